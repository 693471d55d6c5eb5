// Whole powers of ten, so that a log axis always has two labels or more.
function decades(values) {
  const powers = values.filter((value) => value > 0).map(Math.log10);
  return [Math.floor(Math.min(...powers)) - 0.05, Math.ceil(Math.max(...powers)) + 0.05];
}

const plots = {
  errors: ([errors, limit]) => ({
    x: "position",
    y: { title: { text: "error, in nats" }, type: "log", dtick: 1, tickformat: ".0e", minor: { showgrid: true }, range: decades([...errors, limit]) },
    traces: [
      { name: "error", y: errors, mode: "markers", marker: { color: "#2456a6", size: 5 } },
      { name: "limit", x: [0, errors.length - 1], y: [limit, limit], mode: "lines", line: { color: "#1c2330", dash: "dash" } },
    ],
  }),
  layers: ([places, errors, noises, multiple]) => ({
    x: "modules, from the input to the output",
    y: { title: { text: "relative error" }, type: "log", dtick: 1, tickformat: ".0e", range: decades([...errors, ...noises.map((x) => x * multiple), ...noises]) },
    traces: [
      { name: "error", y: errors, text: places, mode: "markers", marker: { size: 7, color: errors.map((x, at) => (x > multiple * noises[at] ? "#b3261e" : "#2456a6")) } },
      { name: "noise", y: noises, text: places, mode: "lines", line: { color: "#8a93a3" } },
      { name: "limit", y: noises.map((x) => x * multiple), text: places, mode: "lines", line: { color: "#1c2330", dash: "dash" } },
    ],
  }),
  costs: ([measure, points]) => ({
    x: "tokens a second, one request at a time",
    y: { title: { text: measure } },
    traces: points.map(([name, speed, score, [low, high]], index) => ({
      name: name.replaceAll("&", "&amp;").replaceAll("<", "&lt;"), // Plotly reads tags
      x: [speed],
      y: [score],
      error_y: { array: [high - score], arrayminus: [score - low] },
      mode: "markers",
      marker: { size: 11, symbol: index },
    })),
  }),
  memory: (curves) => ({
    x: "seconds",
    y: { title: { text: "memory in use, MiB" }, rangemode: "tozero" },
    traces: curves.map((curve, rank) => ({
      name: `rank ${rank}`,
      x: curve.map(([seconds]) => seconds),
      y: curve.map(([, bytes]) => bytes / 2 ** 20),
      mode: "lines",
      line: { dash: ["solid", "dash", "dot", "dashdot"][rank % 4] },
    })),
  }),
};

function draw(cell) {
  for (const element of cell.querySelectorAll(".plot:empty")) {
    const { x, y, traces } = plots[element.dataset.kind](JSON.parse(element.dataset.series));
    const layout = { margin: { t: 10, b: 40, l: 65 }, showlegend: true, xaxis: { title: { text: x }, zeroline: false }, yaxis: y };
    Plotly.newPlot(element, traces, layout, { displayModeBar: false, responsive: true });
  }
}

function openTarget() {
  const cell = document.getElementById(location.hash.slice(1));
  if (cell) cell.open = true;
}

for (const cell of document.querySelectorAll(".cell")) {
  cell.addEventListener("toggle", () => cell.open && draw(cell));
  if (cell.open) draw(cell);
}
for (const section of document.querySelectorAll("#comparison")) draw(section);
addEventListener("hashchange", openTarget);
openTarget();
