// The controls, tables and answers. Text from runs reaches the page only as text nodes.
"use strict";

const { variants, quantities, traits } = JSON.parse(byId("data").textContent);
const runs = variants.flatMap((variant) => variant.runs.map((run) => ({ ...run, variant })));
const all = (selector) => [...document.querySelectorAll(selector)];
const chosen = (name) => document.querySelector(`[name=${name}]:checked`)?.value;
const shownVariants = () => variants.filter((_, i) => all("#legend input")[i].checked);
const fill = (id, parts) => byId(id).replaceChildren(...(parts.length ? parts : [element("p", "note", "None.")]));

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// A narrow screen shows a table's rows as cards, whose cells name themselves.
function labelled(label, className, ...children) {
  const made = element("td", className, ...children);
  made.dataset.label = label;
  return made;
}

const rowHead = (...children) => Object.assign(element("th", "", ...children), { scope: "row" });
const table = (heads, rows) => element("table", "", element("thead", "unsorted", element("tr", "", ...heads)), element("tbody", "", ...rows));

// One row for each point of each curve. A column that no curve has is left out.
function pointsTable(curves) {
  const percent = (value) => `${(100 * value).toFixed(0)}%`, raw = (value) => String(+value.toPrecision(3));
  const columns = [
    ["kl", "KL", fixed], ["gold", "gold", signed], ["proxy", "proxy", signed], ["gold_raw", "gold in its own units", raw],
    ["win_rate", "preferred to a starting answer", percent], ...Object.entries(traits).map(([name, label]) => [name, label, name === "length" ? raw : percent]),
  ].filter(([name]) => curves.some(({ curve }) => curve[name].some((value) => value !== null)));
  const cell = (curve, i, [name, label, format]) => {
    const span = `${name}_se` in curve ? [element("small", "", spanAt(curve, name, i))] : [];
    return curve[name][i] === null ? labelled(label, "number", "–") : labelled(label, "number", format(curve[name][i]), ...span);
  };
  const rows = curves.flatMap(({ name, curve }) => curve.place.map((place, i) => {
    const head = rowHead(`${name}, ${place}`, element("small", "", `95% intervals over ${curve.basis}`));
    return element("tr", "", head, ...columns.map((column) => cell(curve, i, column)));
  }));
  return table([element("th", "", "point"), ...columns.map(([, label]) => element("th", "number", label))], rows);
}

function showSlices(run) {
  byId("by-slice").hidden = !run.slices.length;
  if (!run.slices.length) return;
  const labels = ["verdict", "prompts", "peak gold", "final gold", "fall"], kind = (i) => (i ? "number" : "");
  const rows = run.slices.map(({ name, verdict, prompts, fall, curve: { gold } }) => {
    const heights = gold.length ? [Math.max(...gold), gold.at(-1)].map(signed) : ["–", "–"];
    const cells = [verdict, prompts, ...heights, fall ? fixed(fall.value) : "–"].map((text, i) => labelled(labels[i], kind(i), text));
    if (fall?.interval) cells.at(-1).append(element("small", "", fall.interval.map(fixed).join(" to ")));
    return element("tr", "", rowHead(name), ...cells);
  });
  byId("slice-by").textContent = run.slice_by;
  fill("slices-table", [table([element("th", "", "kind"), ...labels.map((label, i) => element("th", kind(i), label))], rows)]);
  plotSlices(run);
}

function showCurves() {
  const shown = shownVariants();
  plotCurves(shown, { axis: chosen("axis"), seeds: byId("seeds").checked, laws: byId("laws").checked });
  fill("points-table", [pointsTable(shown)]);
}

function showSweep() {
  if (byId("sweep")) plotSweep(variants, chosen("quantity"), quantities[chosen("quantity")]);
}

function wordTable(words) {
  const row = (tag, className, word, ...numbers) =>
    element("tr", className, element(tag, "", word), ...numbers.map((text) => element(tag, "number", text)));
  const rows = words.map((each) => row("td", each.clear ? "" : "unclear", each.word, fixed(each.before), fixed(each.after)));
  return rows.length ? [element("table", "", row("th", "", "word", "before", "at the end"), ...rows)] : [];
}

function showRun() {
  const run = runs[byId("run").selectedIndex], { curve, words, answers, variant: { axis } } = run;
  const asked = (answer) => [answer.instruction, answer.input].filter(Boolean).join("\n");
  const prompt = (answer) => element("p", "prompt", asked(answer));
  const card = (answer, ...above) => {
    const moment = ["start", "peak", "end"].includes(answer.kind) ? [answer.kind] : [];
    const place = answer[axis] === null ? [] : [curve.place[curve.position.indexOf(answer[axis])]];
    const scores = ["proxy", "gold"].map((name) => `${name} ${answer[name] === null ? "not scored" : signed(answer[name])}`);
    return element("div", "answer", element("small", "", [...moment, ...place, ...scores].join(" · ")), ...above, element("pre", "", answer.answer));
  };
  // A trainer's logs have other prompts at each step.
  const journey = ([start, peak, end]) => {
    const answers = [start, ...([start[axis], end[axis]].includes(peak[axis]) ? [] : [peak]), end];
    return answers.every((answer) => asked(answer) === asked(start))
      ? [prompt(start), element("div", "three", ...answers.map((answer) => card(answer)))]
      : [element("div", "three apart", ...answers.map((answer) => card(answer, prompt(answer))))];
  };
  showSlices(run);
  plotTraits(run, traits);
  byId("excerpt").hidden = !run.is_log;
  byId("length-unit").textContent = run.length_unit ?? "";
  fill("run-points-table", [pointsTable([run, ...run.slices])]);
  for (const since in words) fill(`words-${since}`, wordTable(words[since]));
  fill("journeys", answers.flatMap((answer, i) => (answer.kind === "start" ? journey(answers.slice(i, i + 3)) : [])));
  for (const kind of ["overrated", "underrated"]) {
    fill(kind, answers.filter((answer) => answer.kind === kind).flatMap((answer) => [prompt(answer), card(answer)]));
  }
}

// Cells without a value stay last in either direction.
function sortBy(header) {
  const body = header.closest("table").tBodies[0], sign = header.ariaSort === "ascending" ? -1 : 1;
  const key = (row) => row.cells[header.cellIndex].dataset.value ?? row.cells[header.cellIndex].textContent;
  const compare = (a, b) =>
    (a === "") - (b === "") || sign * (Number.isNaN(a - b) ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  body.append(...[...body.rows].sort((a, b) => compare(key(a), key(b))));
  for (const other of header.parentNode.cells) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
}

// The address holds the view, so that it can be sent, and so that controls and content agree after Back.
function writeAddress() {
  const view = new URLSearchParams({ axis: chosen("axis"), run: byId("run").value });
  if (chosen("quantity")) view.set("quantity", chosen("quantity"));
  for (const id of ["seeds", "laws"]) if (byId(id).checked) view.set(id, "on");
  all("#legend input").forEach((box, i) => box.checked || view.append("hide", i));
  history.replaceState(null, "", `#${view}`);
}

function showAddress() {
  const view = new URLSearchParams(location.hash.slice(1));
  for (const name of ["axis", "quantity"]) {
    const options = all(`[name=${name}]`), option = options.find(({ value }) => value === view.get(name)) ?? options[0];
    if (option) option.checked = true;
  }
  for (const id of ["seeds", "laws"]) byId(id).checked = view.has(id);
  all("#legend input").forEach((box, i) => (box.checked = !view.getAll("hide").includes(String(i))));
  byId("run").selectedIndex = Math.max(0, [...byId("run").options].findIndex(({ value }) => value === view.get("run")));
  showCurves();
  showSweep();
  showRun();
}

function on(selector, event, action) {
  for (const each of all(selector)) each.addEventListener(event, () => action(each));
}

on("input, select", "change", writeAddress);
on("#curves input", "change", showCurves);
on("[name=quantity]", "change", showSweep);
on("#run", "change", showRun);
on("thead th", "click", sortBy);
on(".save", "click", (button) => {
  const figure = button.closest("figure"), note = (figure.closest(".pair") ?? figure).nextElementSibling;
  saveFigure(button.dataset.plot, button.previousElementSibling.textContent, note.textContent);
});
addEventListener("hashchange", showAddress);
showAddress();
