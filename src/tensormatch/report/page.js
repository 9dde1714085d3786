"use strict";
// Sorts, filters and pages the table. Every text goes in as a text node, so stays text.
const section = document.getElementById("tensors");
if (section) {
  const PAGE = 100;
  const NUMERIC = [3, 4, 5];
  const find = (selector) => section.querySelector(selector);
  const heads = [...section.querySelectorAll("th")];
  const rows = JSON.parse(find("#rows").textContent).map((cells, index) => ({ cells, index }));
  let shown = rows;
  let start = 0;

  // A long key wraps after a dot, and not in the middle of a word.
  const breakable = (text) =>
    text
      .split(/(?<=\.|::|\/)(?=[a-z_])/i)
      .flatMap((part, place) => (place ? [document.createElement("wbr"), part] : [part]));

  const rowOf = ({ cells, index }) => {
    const row = document.createElement("tr");
    heads.forEach((head, column) => {
      const value = cells[column];
      const cell = row.insertCell();
      cell.append(...breakable((Array.isArray(value) ? value[0] : value) ?? ""));
      if (NUMERIC.includes(column)) cell.dataset.title = head.textContent;
    });
    row.className = cells[1];
    if (cells[heads.length]) {
      const link = Object.assign(document.createElement("a"), { href: `#t${index}` });
      link.append(...breakable(cells[0]));
      link.onclick = (event) => {
        event.preventDefault(); // In a notebook's frame, the link would load the notebook.
        document.getElementById(`t${index}`).scrollIntoView();
      };
      row.cells[0].replaceChildren(link);
    }
    return row;
  };

  const show = (from) => {
    start = from;
    const stop = Math.min(start + PAGE, shown.length);
    const [first, last, all] = [start + 1, stop, shown.length].map((n) => n.toLocaleString("en"));
    find("tbody").replaceChildren(...shown.slice(start, stop).map(rowOf));
    find("output").textContent = stop ? `${first} to ${last} of ${all}` : "no tensor";
    find("#back").disabled = start === 0;
    find("#on").disabled = stop === shown.length;
    find("#back").hidden = find("#on").hidden = shown.length <= PAGE;
    find(".scroll").scrollTop = 0;
  };

  const textOf = (row) =>
    (row.text ??= row.cells.filter((cell) => typeof cell === "string").join(" ").toLowerCase());

  const filter = () => {
    const words = find("input").value.toLowerCase().split(" ").filter(Boolean);
    shown = rows.filter((row) => words.every((word) => textOf(row).includes(word)));
    show(0);
  };

  // Digits are padded so that layer 2 comes before layer 10.
  const keyOf = (cell) =>
    typeof cell === "string" ? cell.replace(/\d+/g, (n) => n.padStart(12, "0")) : (cell?.[1] ?? -1);

  heads.forEach((head, column) => {
    head.onclick = () => {
      const before = head.getAttribute("aria-sort");
      const down = before ? before === "ascending" : NUMERIC.includes(column);
      heads.forEach((other) => other.removeAttribute("aria-sort"));
      head.setAttribute("aria-sort", down ? "descending" : "ascending");
      rows.forEach((row) => (row.key = keyOf(row.cells[column])));
      rows.sort((a, b) => ((a.key > b.key) - (a.key < b.key)) * (down ? -1 : 1) || a.index - b.index);
      filter();
    };
  });
  find("input").oninput = filter;
  find("#back").onclick = () => show(start - PAGE);
  find("#on").onclick = () => show(start + PAGE);
  show(0);
}
