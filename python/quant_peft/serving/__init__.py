"""An HTTP server with the OpenAI API."""
