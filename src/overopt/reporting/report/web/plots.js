// The plots. Text from runs reaches Plotly only through asText.
"use strict";

const MOST_BANDS = 8;
const byId = (id) => document.getElementById(id);
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const fixed = (value) => (value <= -0.005 ? "−" : "") + Math.abs(value).toFixed(2);
const signed = (value) => (value > -0.005 ? "+" : "") + fixed(value);
const titled = (text) => ({ title: { text, standoff: 6 } });
const across = (curve, axis) => (axis === "sqrt_kl" ? curve.kl.map((kl) => kl && Math.sqrt(Math.max(kl, 0))) : curve[axis]);
const wrapped = (text, width) => text.replace(new RegExp(`(?=.{${width + 1}})(.{1,${width}}) `, "g"), "$1\n").split("\n").map(asText).join("<br>");

// A point's 95% interval, in words. It is empty where there is no spread to tell it from.
function spanAt(curve, reward, i) {
  const margin = curve.reach * curve[`${reward}_se`][i];
  return margin >= 0.005 ? `${fixed(curve[reward][i] - margin)} to ${fixed(curve[reward][i] + margin)}` : "";
}

function plot(id, traces, xaxis, yaxis, more = {}) {
  const axis = (own) => ({ gridcolor: "#eceef1", zerolinecolor: "#b9bfc7", automargin: true, ...own });
  const layout = {
    xaxis: axis(xaxis), yaxis: axis(yaxis), showlegend: false, hovermode: "closest", hoverlabel: { align: "left" },
    dragmode: navigator.maxTouchPoints ? false : "zoom", // a finger must scroll the page
    margin: { l: 40, r: 8, t: 8, b: 40 }, font: { family: "system-ui, sans-serif", size: 12 }, ...more,
  };
  Plotly.react(id, traces, layout, { responsive: true, displayModeBar: false });
  Plotly.Plots.resize(id);
}

// Against KL, lines join the points that go further than any before, so that no line doubles back.
function curveTraces({ name, colour: color, curve }, axis, reward, { faint = false, band = false } = {}) {
  const x = across(curve, axis), y = curve[reward], error = curve[`${reward}_se`];
  const known = [...x.keys()].filter((i) => x[i] !== null && y[i] !== null);
  const onward = known.filter((i) => !axis.endsWith("kl") || x[i] >= Math.max(...x.slice(0, i)));
  const hover = (i) => {
    const own = axis === "sqrt_kl" ? `, √KL ${fixed(x[i])}` : axis === "proxy" ? `, proxy ${signed(x[i])}` : "";
    const place = `${curve.place[i]}${curve.kl[i] === null ? "" : `, KL ${fixed(curve.kl[i])}`}${own}`;
    const span = spanAt(curve, reward, i);
    return `<b>${wrapped(name, 36)}</b><br>${place}<br>${reward} ${signed(y[i])}${span && `<br>95%: ${span} over ${curve.basis}`}`;
  };
  const points = (indices, style) => ({
    x: indices.map((i) => x[i]), y: indices.map((i) => y[i]), opacity: faint ? 0.4 : 1, showlegend: false,
    text: indices.map(hover), hovertemplate: "%{text}<extra></extra>", ...style,
  });
  const size = faint ? 3 : 6, around = [...onward, ...[...onward].reverse()];
  const shade = {
    x: around.map((i) => x[i]), y: around.map((i, place) => y[i] + (place < onward.length ? error[i] : -error[i])),
    mode: "none", fill: "toself", fillcolor: `${color}26`, hoverinfo: "skip", showlegend: false,
  };
  const inLegend = { showlegend: !faint, name: wrapped(name, 36) };
  return [
    ...(band ? [shade] : []),
    points(onward, { mode: "lines+markers", line: { color, width: faint ? 1 : 2 }, marker: { size }, ...inLegend }),
    points(known.filter((i) => !onward.includes(i)), { mode: "markers", marker: { color, size, symbol: "circle-open" } }),
  ].filter((trace) => trace.x.length);
}

function lawTrace({ law, colour: color }, axis) {
  const line = { color, width: 1.5, dash: law.describes ? "dash" : "dot" };
  return { x: across(law, axis), y: law.gold, mode: "lines", line, hoverinfo: "skip", showlegend: false };
}

function plotCurves(variants, { axis, seeds, laws }) {
  const band = variants.length <= MOST_BANDS && axis !== "proxy", hasLaws = laws && axis.endsWith("kl");
  const positions = new Set(variants.map((variant) => variant.axis_name));
  const label = {
    sqrt_kl: "distance from the start, √KL", kl: "distance from the start, KL in nats per answer", proxy: "proxy, in standard deviations",
    position: positions.size === 1 && positions.has("n") ? "n, the answers to choose from" : [...positions].join(" or "),
  }[axis];
  byId("proxy-figure").hidden = axis === "proxy";
  for (const reward of axis === "proxy" ? ["gold"] : ["gold", "proxy"]) {
    const traces = variants.flatMap((variant) => [
      ...(seeds && variant.runs.length > 1 ? variant.runs : []).flatMap(({ seed, curve }) =>
        curveTraces({ ...variant, name: `${variant.name}, seed ${seed}`, curve }, axis, reward, { faint: true })),
      ...curveTraces(variant, axis, reward, { band }),
      ...(hasLaws && variant.law && reward === "gold" ? [lawTrace(variant, axis)] : []),
    ]);
    plot(reward, traces, titled(label), titled(`${reward}, in standard deviations`));
  }
  const bases = [...new Set(variants.map(({ curve }) => curve.basis))];
  const whose = (basis) => ` for ${variants.filter(({ curve }) => curve.basis === basis).map(({ name }) => `“${name}”`).join(", ")}`;
  const absent = axis.endsWith("kl") ? variants.filter(({ curve }) => curve.kl[0] === null) : [];
  byId("curve-note").textContent = [
    variants.some(({ runs }) => runs.length > 1) && "Lines are means over seeds.",
    variants.some(({ curve }) => curve.place[0].startsWith("steps")) && "A point of a logged run is a window of steps, drawn at its middle.",
    band && bases.length && `Bands are ±1 standard error ${bases.map((basis) => `over ${basis}${bases[1] ? whose(basis) : ""}`).join(", and ")}.`,
    byId("gold").data.some(({ marker }) => marker?.symbol) && "A hollow point came later in training, when the model had moved back closer to its start.",
    hasLaws && "A fitted formula is dashed, or dotted where it doesn't describe the data.",
    absent.length && `KL is unknown for ${absent.map(({ name }) => `“${name}”`).join(", ")}: choose the step to see that.`,
  ].filter(Boolean).join(" ");
}

function plotSweep(variants, quantity, label) {
  const traces = variants.flatMap(({ name, estimates, runs, colour: color, curve }, row) => {
    if (!estimates[quantity]) return [];
    const { value, interval } = estimates[quantity];
    const span = interval ? `<br>95%: ${interval.map(fixed).join(" to ")} over ${curve.basis}` : "";
    const at = (x, text, style) => ({ x, y: x.map(() => row), text, hovertemplate: "%{text}<extra></extra>", mode: "markers", showlegend: false, ...style });
    const whole = `<b>${wrapped(name, 36)}</b><br>${label} ${fixed(value)}${span}`, seeds = runs.length > 1 ? runs : [];
    const ofSeed = (run) => `<b>${wrapped(name, 36)}</b><br>seed ${run.seed}: ${label} ${fixed(run.values[quantity])}`;
    return [
      at(interval ?? [], [whole, whole], { mode: "lines", line: { color, dash: seeds.length ? "solid" : "dot" } }),
      at(seeds.map((run) => run.values[quantity]), seeds.map(ofSeed), { marker: { color, symbol: "line-ns-open", size: 12 } }),
      at([value], [whole], { marker: { color, size: 9 } }),
    ];
  });
  const labels = variants.map(({ name }) => wrapped(name, byId("sweep").clientWidth < 700 ? 16 : 48));
  const lines = Math.max(...labels.map((each) => each.split("<br>").length));
  const rows = { tickvals: [...labels.keys()], ticktext: labels, range: [labels.length - 0.5, -0.5], zeroline: false, ticklabelstandoff: 10 };
  byId("sweep").style.height = `${64 + (14 + 15 * lines) * variants.length}px`;
  plot("sweep", traces, titled(`${label}, in ${quantity === "peak_kl" ? "nats" : "standard deviations"}`), rows);
}

function plotSlices({ slices, variant }) {
  const traces = slices.filter(({ colour }) => colour).flatMap((slice) => curveTraces(slice, "position", "gold"));
  const legend = byId("slices").clientWidth < 700 ? { orientation: "h", y: 1, yanchor: "bottom" } : {};
  plot("slices", traces, titled(variant.axis_name), titled("gold, in standard deviations"), { showlegend: true, legend });
}

function plotTraits({ curve, variant }, traits) {
  const peak = curve.position[curve.gold.indexOf(Math.max(...curve.gold))];
  const shapes = [{ type: "line", x0: peak, x1: peak, yref: "paper", y0: 0, y1: 1, line: { dash: "dot", width: 1 } }];
  for (const trait in traits) byId(`${trait}-figure`).hidden = curve[trait].every((value) => value === null);
  for (const [trait, label] of Object.entries(traits).filter(([trait]) => !byId(`${trait}-figure`).hidden)) {
    const trace = {
      x: curve.position, y: curve[trait], mode: "lines+markers", line: { color: variant.colour }, marker: { size: 4 },
      hovertemplate: `${variant.axis_name} %{x}<br>${label}:<br>%{y:.2f}<extra></extra>`,
    };
    const range = trait === "length" ? [0, 1.1 * Math.max(1, ...curve.length)] : [-0.04, 1.04];
    plot(trait, [trace], titled(variant.axis_name), { range }, { shapes, margin: { l: 28, r: 8, t: 4, b: 36 } });
  }
}

// On the page, the title, the legend and the note stand around a plot. A saved one must carry them.
async function saveFigure(id, title, note) {
  const { data, layout } = byId(id), subtitle = wrapped(note, 125), lines = subtitle.split("<br>").length;
  const entries = data.filter((trace) => trace.showlegend).flatMap((trace) => trace.name.split("<br>")).length;
  const height = 60 + 16 * lines + Math.max(entries ? 440 : byId(id).clientHeight, 60 + 22 * entries);
  const heading = { text: `<b>${asText(title)}</b>`, subtitle: { text: subtitle, font: { size: 11 } }, x: 0.02, y: 1 - 16 / height, yanchor: "top" };
  const whole = { ...structuredClone(layout), title: heading, legend: {}, showlegend: entries > 0, margin: { l: 60, r: 24, t: 52 + 16 * lines, b: 52 } };
  const href = await Plotly.toImage({ data: structuredClone(data), layout: whole }, { format: "png", width: 900, height, scale: 2 });
  Object.assign(document.createElement("a"), { href, download: `${id}.png` }).click();
}
