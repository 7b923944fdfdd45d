"""llama.cpp, which only the tests marked `full` have."""

import numpy as np


def load_peer(path, context=512, **options):
    import llama_cpp

    options |= {"n_ctx": context, "n_threads": 1, "n_threads_batch": 1, "logits_all": True}
    return llama_cpp.Llama(str(path), verbose=False, **options)


def run_peer(peer, tokens):
    peer.eval(list(map(int, tokens)))
    return np.array(peer.scores[: len(tokens)])
