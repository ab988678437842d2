"use strict";
// Names come from the model, so they reach the page only as text nodes.
const byId = (id) => document.getElementById(id);
const { rows, labels } = JSON.parse(byId("data").textContent);
const PAGE = 200;
let limit = PAGE;
let stretch = null;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function tableRow([name, op, kind, place, reason, rewrite]) {
  const verdict = element("span", "key", element("i", kind), labels[kind]);
  const breakable = name.split(/(?=\/)/).flatMap((part) => [part, document.createElement("wbr")]);
  return element(
    "tr", "",
    element("td", "name", ...breakable),
    element("td", "", op),
    element("td", "verdict", verdict, " ", element("span", "quiet", place)),
    element("td", "story", reason),
    element("td", "story", rewrite),
  );
}

function show() {
  const all = rows[byId("side").value];
  const kind = byId("kind").value;
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const found = (stretch ? all.slice(...stretch) : all).filter((row) => {
    const line = row.join(" ").toLowerCase();
    return (!kind || row[2] === kind) && words.every((word) => line.includes(word));
  });
  byId("rows").replaceChildren(...found.slice(0, limit).map(tableRow));
  byId("count").textContent = `${found.length} of ${all.length} nodes`;
  byId("more").hidden = found.length <= limit;
  byId("all").hidden = !stretch;
}

function restart(newStretch = null) {
  [limit, stretch] = [PAGE, newStretch];
  show();
}

for (const id of ["side", "kind", "search"]) byId(id).addEventListener("input", () => restart());
byId("all").addEventListener("click", () => restart());
byId("more").addEventListener("click", () => {
  limit += 5 * PAGE;
  show();
});
for (const strip of document.querySelectorAll(".strip")) {
  strip.addEventListener("click", (event) => {
    const part = event.target.closest("[data-start]");
    if (!part) return;
    const start = Number(part.dataset.start);
    byId("side").value = strip.dataset.side;
    byId("kind").value = byId("search").value = "";
    restart([start, start + Number(part.dataset.layers)]);
    byId("nodes").scrollIntoView();
  });
}
byId("by-work")?.addEventListener("input", (event) => {
  byId("picture").classList.toggle("by-work", event.target.checked);
});
show();
