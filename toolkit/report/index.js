"use strict";
const STEP = 500; // rows that are laid out at a time
const form = document.getElementById("filters");
const more = document.getElementById("more");
const body = document.querySelector("tbody");
const rows = [...body.rows];
const collator = new Intl.Collator(undefined, { numeric: true });
let limit = STEP;

function matches(row) {
  const { text, least, most, odds, unfamiliar } = form.elements;
  const data = row.dataset;
  return (
    [...row.querySelectorAll("td:not(.number)")].map((cell) => cell.textContent).join(" ").toLowerCase()
      .includes(text.value.trim().toLowerCase()) &&
    (!least.value || +data.score >= +least.value) &&
    (!most.value || +data.score <= +most.value) &&
    (!odds?.checked || data.odds === "1") &&
    (!unfamiliar.checked || data.unfamiliar === "1")
  );
}

function filter() {
  let found = 0;
  for (const row of rows) row.hidden = !matches(row) || ++found > limit;
  more.hidden = found <= limit;
  const part = found < rows.length ? `${found.toLocaleString("en")} of ` : "";
  const all = `${rows.length.toLocaleString("en")} slide${rows.length > 1 ? "s" : ""}`;
  document.getElementById("count").textContent = part + all;
}

function sort(button) {
  const key = button.dataset.sort;
  const heading = button.parentElement;
  const descending = heading.ariaSort ? heading.ariaSort === "ascending" : key !== "id";
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = descending ? "descending" : "ascending";
  rows.sort((first, second) => {
    const [a, b] = [first.dataset[key], second.dataset[key]];
    if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
    return (key === "id" ? collator.compare(a, b) : a - b) * (descending ? -1 : 1);
  });
  for (const row of rows) body.append(row);
  filter();
}

for (const button of document.querySelectorAll("[data-sort]")) button.onclick = () => sort(button);
form.oninput = filter;
form.onsubmit = (event) => event.preventDefault();
more.onclick = () => {
  limit += STEP;
  filter();
};
window.onpageshow = filter; // going back restores the form
