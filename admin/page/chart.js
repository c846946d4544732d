
const chartLeft = 44, chartRight = 4, chartTop = 6, chartBottom = 18;

function linearScale(highest) {
  const half = Math.max(highest, 2) / 2, unit = 10 ** Math.floor(Math.log10(half));
  const step = [1, 2, 3, 4, 5, 6, 8, 10].find((m) => m * unit >= half) * unit;
  return { ticks: [0, step, 2 * step], share: (v) => v / (2 * step) };
}

// Waits and holds differ by orders of magnitude.
function logScale(highest) {
  const low = -3, high = Math.max(-1, Math.ceil(Math.log10(highest))), ticks = [];
  for (let e = low; e <= high; e += high - low > 4 ? 2 : 1) ticks.push(10 ** e);
  return { ticks, share: (v) => Math.max(0, (Math.log10(v) - low) / (high - low)) };
}

// chart draws series of {color, value(point), area, thin} over view.points. A
// value of null leaves a gap.
function chart(card, view, { label, series, scale, format, height = 140 }) {
  const width = Math.max(200, card.clientWidth - 2 * parseFloat(getComputedStyle(card).paddingLeft));
  const { ticks, share } = scale(Math.max(0, ...series.flatMap((s) => view.points.map(s.value))));
  const x = (time) => +(chartLeft + (width - chartLeft - chartRight) * (1 - (view.end - time) / view.span)).toFixed(1);
  const floor = height - chartBottom;
  const y = (value) => +(floor - (floor - chartTop) * share(value)).toFixed(1);
  const upright = (name, time) => h(name, { x1: x(time), x2: x(time), y1: chartTop, y2: floor });

  const draw = (s) => {
    const runs = [[]];
    for (const point of view.points) {
      const value = s.value(point);
      if (value === null) runs.push([]);
      else runs.at(-1).push([x(point.at), y(value)]);
    }
    const drawn = runs.filter((run) => run.length), path = (run) => `M${run.join("L")}`;
    return [
      s.area && h("path.area", tone(s.color), { d: drawn.map((run) => `${path(run)}V${floor}H${run[0][0]}Z`).join("") }),
      h(`path.line.${s.thin ? "thin" : ""}`, tone(s.color), { d: drawn.map(path).join("") }),
    ];
  };
  return h("svg.chart", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label },
    ticks.map((tick) => [
      h("line.grid", { x1: chartLeft, x2: width - chartRight, y1: y(tick), y2: y(tick) }),
      h("text", { x: chartLeft - 6, y: y(tick) + 3.5, "text-anchor": "end" }, format(tick)),
    ]),
    [["start", 1], ["middle", 0.5], ["end", 0]].map(([anchor, back]) =>
      h("text", { x: x(view.end - back * view.span), y: height - 3, "text-anchor": anchor }, clock(view.end - back * view.span))),
    view.marks.map((time) => upright("line.mark", time)),
    series.map(draw),
    view.cursor && upright("line.cursor", view.cursor.at));
}

// shareAt says how far across a chart's plot a pointer is, from 0 to 1.
function shareAt(svg, event) {
  const box = svg.getBoundingClientRect();
  return (event.clientX - box.left - chartLeft) / (box.width - chartLeft - chartRight);
}
