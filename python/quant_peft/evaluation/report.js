// Numbers sort with the largest first, and text from A; a second click reverses either.
const collator = new Intl.Collator("en", { numeric: true });

function sortBy(heading) {
  const isNumber = heading.classList.contains("number");
  const before = heading.getAttribute("aria-sort");
  const ascends = before ? before === "descending" : !isNumber || heading.cellIndex === 0;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascends ? "ascending" : "descending");

  const body = heading.closest("table").tBodies[0];
  const rows = [...body.rows].sort((first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[heading.cellIndex].dataset.key);
    // Rows without a value come last in both directions.
    if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
    return (isNumber ? a - b : collator.compare(a, b)) * (ascends ? 1 : -1);
  });
  body.append(...rows);
}

for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => sortBy(heading));
}
