const plots = {
  errors: ([errors, limit]) => ({
    x: "position",
    y: { title: { text: "nats" }, type: "log", exponentformat: "power" },
    traces: [
      { name: "error", y: errors, mode: "markers", marker: { color: "#2456a6", size: 5 } },
      { name: "budget", x: [0, errors.length - 1], y: [limit, limit], mode: "lines", line: { color: "#1c2330", dash: "dash" } },
    ],
  }),
  memory: (curves) => ({
    x: "seconds",
    y: { title: { text: "anonymous MiB" }, rangemode: "tozero" },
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
addEventListener("hashchange", openTarget);
openTarget();
