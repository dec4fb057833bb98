// Text from runs reaches the page only through textContent, and Plotly only through asText.
"use strict";

const { variants, quantities, traits } = JSON.parse(document.getElementById("data").textContent);
const runs = variants.flatMap((variant) => variant.runs.map((run) => ({ ...run, variant })));
const MOST_BANDS = 8;
const POSITION = new Set(variants.map((variant) => variant.axis)).size > 1 ? "step (n for best-of-n)" : variants[0].axis;
const AXES = { sqrt_kl: "√KL", kl: "KL, nats per answer", position: POSITION, proxy: "proxy reward" };

const byId = (id) => document.getElementById(id);
const chosen = (name) => document.querySelector(`[name=${name}]:checked`).value;
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const signed = (value) => (value === null ? "skipped" : (value < 0 ? "−" : "+") + Math.abs(value).toFixed(2));
const plusOrMinus = (error) => (error >= 0.005 ? ` ± ${error.toFixed(2)}` : "");

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function plot(id, traces, xaxis, yaxis, more = {}) {
  const axis = (own) => ({ gridcolor: "#eceef1", zerolinecolor: "#b9bfc7", automargin: true, ...own });
  const layout = {
    xaxis: axis(xaxis), yaxis: axis(yaxis), showlegend: false, hovermode: "closest",
    margin: { l: 40, r: 8, t: 24, b: 40 }, font: { family: "system-ui, sans-serif", size: 12 }, ...more,
  };
  const modeBarButtons = [["toImage", "zoom2d", "pan2d", "resetScale2d"]];
  Plotly.react(id, traces, layout, { responsive: true, displaylogo: false, modeBarButtons });
}

const titled = (text) => ({ title: { text, standoff: 6 } });
const across = (curve, axis) => (axis === "sqrt_kl" ? curve.kl.map((kl) => kl && Math.sqrt(kl)) : curve[axis]);

// Against KL, lines join the points that go further than any before, so that no line doubles back.
function curveTraces(variant, curve, axis, reward, { name, faint = false, band = false }) {
  const x = across(curve, axis), y = curve[reward], error = curve[`${reward}_se`], color = variant.colour;
  const known = [...x.keys()].filter((i) => x[i] !== null);
  const onward = known.filter((i) => !axis.endsWith("kl") || x[i] >= Math.max(...x.slice(0, i)));
  const points = (indices, style) => ({
    x: indices.map((i) => x[i]), y: indices.map((i) => y[i]), opacity: faint ? 0.4 : 1,
    text: indices.map((i) => `${asText(name)}<br>${variant.axis} ${curve.position[i]}: ${signed(y[i])}${plusOrMinus(error[i])}`),
    hovertemplate: "%{text}<extra></extra>", ...style,
  });
  const size = faint ? 3 : 6, around = [...onward, ...[...onward].reverse()];
  const shade = {
    x: around.map((i) => x[i]), y: around.map((i, place) => y[i] + (place < onward.length ? error[i] : -error[i])),
    mode: "none", fill: "toself", fillcolor: `${color}26`, hoverinfo: "skip",
  };
  return [
    ...(band ? [shade] : []),
    points(onward, { mode: "lines+markers", line: { color, width: faint ? 1 : 2 }, marker: { size } }),
    points(known.filter((i) => !onward.includes(i)), { mode: "markers", marker: { color, size, symbol: "circle-open" } }),
  ].filter((trace) => trace.x.length);
}

function drawCurves() {
  const axis = chosen("axis"), boxes = byId("legend").querySelectorAll("input");
  const shown = variants.filter((_, i) => boxes[i].checked);
  const band = shown.length <= MOST_BANDS && axis !== "proxy";
  byId("proxy").hidden = axis === "proxy";
  for (const reward of axis === "proxy" ? ["gold"] : ["gold", "proxy"]) {
    const traces = shown.flatMap((variant) => {
      const { name, law, colour } = variant;
      const seeds = byId("seeds").checked && variant.runs.length > 1 ? variant.runs : [];
      const hasLaw = law && byId("laws").checked && reward === "gold" && axis.endsWith("kl");
      const line = { color: colour, width: 1.5, dash: law?.describes ? "dash" : "dot" };
      return [
        ...seeds.flatMap((run) => curveTraces(variant, run.curve, axis, reward, { name: `${name}, seed ${run.seed}`, faint: true })),
        ...curveTraces(variant, variant.curve, axis, reward, { name, band }),
        ...(hasLaw ? [{ x: across(law, axis), y: law.gold, mode: "lines", line, hoverinfo: "skip" }] : []),
      ];
    });
    plot(reward, traces, titled(AXES[axis]), titled(`${reward} reward`), { width: null });
    Plotly.Plots.resize(reward);
  }
}

function drawSweep() {
  if (!byId("sweep")) return;
  const name = chosen("quantity"), isNarrow = byId("sweep").clientWidth < 700;
  const traces = variants.flatMap(({ estimates, runs, colour: color, law }, row) => {
    if (!estimates[name]) return [];
    const { value, interval } = estimates[name];
    const isHollow = (name === "alpha" || name === "beta") && !law?.describes;
    const at = (x, style) => ({ x, y: x.map(() => row), hoverinfo: "x", mode: "markers", ...style });
    return [
      at(interval ?? [], { mode: "lines+markers", line: { color }, marker: { size: 2 } }),
      at(runs.map((run) => run.values[name]), { marker: { color, symbol: "line-ns-open", size: 12 } }),
      at([value], { marker: { color: isHollow ? "white" : color, size: 9, line: { color, width: 2 } } }),
    ];
  });
  const labels = variants.map(({ name }) => asText(name).replaceAll(", ", isNarrow ? "<br>" : ", "));
  const lines = Math.max(...labels.map((label) => label.split("<br>").length));
  const height = 80 + (12 + 15 * lines) * variants.length;
  const rows = { tickvals: [...labels.keys()], ticktext: labels, range: [labels.length - 0.5, -0.5], zeroline: false };
  byId("sweep").style.height = `${height}px`;
  plot("sweep", traces, titled(quantities[name]), rows);
}

function answerCard(answer, axis) {
  const moment = ["start", "peak", "end"].includes(answer.kind) ? [answer.kind] : [];
  const place = answer[axis] === null ? [] : [`${axis} ${answer[axis]}`];
  const facts = [...moment, ...place, `proxy ${signed(answer.proxy)}`, `gold ${signed(answer.gold)}`];
  return element("div", "answer", element("small", "", facts.join(" · ")), element("pre", "", answer.answer));
}

function wordTable(words) {
  const row = (tag, className, word, ...numbers) =>
    element("tr", className, element(tag, "", word), ...numbers.map((text) => element(tag, "number", text)));
  const rows = words.map((each) => row("td", each.clear ? "" : "unclear", each.word, each.before.toFixed(2), each.after.toFixed(2)));
  return rows.length ? [element("table", "", row("th", "", "word", "before", "at the end"), ...rows)] : [];
}

function showRun() {
  const { curve, words, answers, variant } = runs[byId("run").selectedIndex];
  const peak = curve.position[curve.gold.indexOf(Math.max(...curve.gold))];
  const shapes = [{ type: "line", x0: peak, x1: peak, yref: "paper", y0: 0, y1: 1, line: { dash: "dot", width: 1 } }];
  for (const [trait, label] of Object.entries(traits)) {
    const trace = { x: curve.position, y: curve[trait], mode: "lines+markers", line: { color: variant.colour }, marker: { size: 4 } };
    const range = trait === "length" ? [0, 1.1 * Math.max(1, ...curve.length)] : [-0.04, 1.04];
    const title = { text: label, font: { size: 12 }, x: 0.5 };
    plot(trait, [trace], titled(variant.axis), { range }, { shapes, title, margin: { l: 28, r: 8, t: 28, b: 36 } });
  }
  const fill = (id, parts) => byId(id).replaceChildren(...(parts.length ? parts : [element("p", "note", "None.")]));
  const prompt = (answer) => element("p", "prompt", [answer.instruction, answer.input].filter(Boolean).join("\n"));
  const card = (answer) => answerCard(answer, variant.axis);
  for (const since in words) fill(`words-${since}`, wordTable(words[since]));
  fill("journeys", answers.flatMap((answer, i) =>
    answer.kind === "start" ? [prompt(answer), element("div", "three", ...answers.slice(i, i + 3).map(card))] : []));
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

function on(selector, event, action) {
  for (const each of document.querySelectorAll(selector)) each.addEventListener(event, () => action(each));
}

on("[name=axis], #seeds, #laws, #legend input", "change", drawCurves);
on("[name=quantity]", "change", drawSweep);
on("#run", "change", showRun);
on("thead th", "click", sortBy);
if (runs.every((run) => run.curve.kl[0] === null)) document.querySelector("[value=position]").checked = true;
drawCurves();
drawSweep();
showRun();
