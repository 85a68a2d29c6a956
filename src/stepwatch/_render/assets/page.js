const data = JSON.parse(document.getElementById("data").textContent);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue("--" + name).trim();

function plot(id, traces, { xaxis, yaxis, ...rest }) {
  const axis = { gridcolor: colour("rule"), zeroline: false, automargin: true };
  const layout = {
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: colour("soft"), family: "system-ui, sans-serif", size: 12 },
    margin: { l: 50, r: 10, t: 26, b: 40 },
    showlegend: false,
    hoverlabel: { bgcolor: colour("card"), font: { color: colour("text") } },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
    ...rest,
  };
  Plotly.react(id, traces, layout, { responsive: true, displayModeBar: false });
}

function drawSteps({ x, y, marks, warmup }) {
  const upright = { xref: "x", yref: "paper", y0: 0, y1: 1, layer: "below" };
  const label = { yref: "paper", y: 1, xanchor: "left", yanchor: "bottom", showarrow: false };
  const shapes = marks.map(([step, name]) => ({
    ...upright, type: "line", x0: step + 0.5, x1: step + 0.5,
    line: { color: colour("soft"), width: 1, dash: name === "epoch" ? "dot" : "solid" },
  }));
  const trials = marks.filter(([, name]) => name !== "epoch").slice(0, 12);
  const annotations = trials.map(([step, text]) => ({ ...label, x: step + 0.5, text }));
  if (warmup) {
    shapes.push({ ...upright, type: "rect", x0: 0.5, x1: warmup + 0.5, fillcolor: colour("input"), opacity: 0.2, line: { width: 0 } });
    if (!trials.length) annotations.push({ ...label, x: 0.5, text: "warm-up" });
  }
  const sorted = [...y].sort((a, b) => a - b);
  const spread = sorted[sorted.length - 1] / sorted[sorted.length >> 1];
  const trace = {
    x, y, mode: x.length < 150 ? "lines+markers" : "lines", marker: { size: 4 }, line: { color: colour("forward"), width: 1.4 },
    hovertemplate: "step %{x:,}: %{y:.3~f} ms<extra></extra>",
  };
  const yaxis = spread > 20 ? { type: "log", title: { text: "ms (log scale)" } } : { rangemode: "tozero", title: { text: "ms" } };
  plot("steps", [trace], { height: 270, shapes, annotations, xaxis: { title: { text: "step" }, showgrid: false }, yaxis });
}

function drawLanes({ spans, arrows }) {
  const height = (span) => (span.lane === "host" ? 1 : 0);
  const middle = (span) => (span.start_s + span.length_s / 2) * 1e3;
  const traces = [...new Set(spans.map((span) => span.role))].map((role) => {
    const own = spans.filter((span) => span.role === role);
    return {
      type: "bar", orientation: "h", name: role, width: 0.55,
      y: own.map(height), base: own.map((span) => span.start_s * 1e3), x: own.map((span) => span.length_s * 1e3),
      text: spans.length < 200 ? own.map((span) => span.name) : undefined,
      textposition: "inside", insidetextanchor: "start", textangle: 0, textfont: { color: "#fff", size: 12 },
      hovertext: own.map((span) => `${span.name}<br>${span.took}`), hoverinfo: "text",
      marker: { color: colour(role), line: { color: colour("page"), width: spans.length < 200 ? 1 : 0 } },
    };
  });
  const annotations = arrows.map(([from, to]) => ({
    ax: middle(spans[from]), ay: 0.72, axref: "x", ayref: "y", x: middle(spans[to]), y: 0.28,
    text: "", arrowhead: 2, arrowwidth: 1.6, arrowcolor: colour("text"),
  }));
  const two = spans.some((span) => span.lane !== "host");
  plot("lanes", traces, {
    height: two ? 250 : 160, barmode: "overlay", annotations, showlegend: true, hovermode: "closest",
    uniformtext: { mode: "hide", minsize: 9 }, legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    xaxis: { title: { text: "ms from the start of the step" } },
    yaxis: { tickvals: [0, 1], ticktext: ["GPU ", "host "], fixedrange: true, showgrid: false },
  });
}

function drawSeries({ title, x, y }, index) {
  const trace = { x, y, mode: "lines", fill: "tozeroy", fillcolor: "#3b82d622", line: { color: colour("forward"), width: 1.4 },
    hovertemplate: "%{y:,.4~r}<extra></extra>" };
  plot("series-" + index, [trace], {
    height: 200, hovermode: "x", title: { text: title, x: 0, font: { size: 13, color: colour("text") } },
    xaxis: { title: { text: data.timed ? "seconds" : "reading" }, showgrid: false },
    yaxis: title.includes("(%)") ? { range: [0, 104] } : { rangemode: "tozero" },
  });
}

function draw() {
  if (data.steps) drawSteps(data.steps);
  if (data.lanes) drawLanes(data.lanes);
  data.series.forEach(drawSeries);
}
draw();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
