// The plot of KL against size. It is drawn in pixels, so that its text is as large on any screen.

const MARGIN = { left: 58, right: 10, top: 10, bottom: 40 };
const LEAST_KL = 1e-6; // a logarithmic axis has no zero, so anything lower is drawn here

function sizeAxis(sizes, width) {
  const [least, most] = [Math.min(...sizes), Math.max(...sizes)];
  const room = Math.max(most - least, most / 5) / 8;
  const [low, high] = [Math.max(least - room, 0), most + room];
  const wanted = ((high - low) * 90) / width;
  const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(wanted)))
    .find((n) => n >= wanted);
  const ticks = [];
  for (let i = Math.ceil(low / step); i * step <= high; i++) ticks.push(i * step);
  const span = width - MARGIN.left - MARGIN.right;
  return [(bytes) => MARGIN.left + (span * (bytes - low)) / (high - low), ticks];
}

function klAxis(kls, height) {
  const power = (kl) => Math.log10(Math.max(kl, LEAST_KL));
  const [low, high] = [Math.min(...kls.map(power)) - 0.3, Math.max(...kls.map(power)) + 0.3];
  const ticks = [];
  for (let decade = Math.floor(low); decade <= high; decade++)
    for (const n of high - low < 3.5 ? [1, 2, 5] : [1]) ticks.push(n * 10 ** decade);
  const span = height - MARGIN.top - MARGIN.bottom;
  return [
    (kl) => MARGIN.top + (span * (high - power(kl))) / (high - low),
    ticks.filter((kl) => kl >= LEAST_KL && power(kl) >= low && power(kl) <= high),
  ];
}

// Each name goes to the nearest place beside its point where it covers no other name, and
// would not pass for another point's.
function nameLabels(points, taken, width, height) {
  const ruler = document.createElement("canvas").getContext("2d");
  ruler.font = "12px system-ui, sans-serif";
  const overlap = (a, b) => a.x < b.x + b.width && b.x < a.x + a.width && Math.abs(a.y - b.y) < 14;
  const isFree = (box) =>
    box.x > MARGIN.left && box.x + box.width < width && box.y > MARGIN.top + 6 &&
    box.y < height - MARGIN.bottom - 6 && !taken.some((other) => overlap(box, other));
  const distance = (box, { x, y }) =>
    Math.hypot(Math.max(box.x - x, x - box.x - box.width, 0), box.y - y);
  return points.map(({ x, y, name, flagged }) => {
    const length = ruler.measureText(visible(name)).width;
    const boxes = [-10, 10, -24, 24, -38, 38, -52, 52, -66, 66].flatMap((shift) =>
      [x + 11, x - 11 - length].map((left) => ({ x: left, y: y + shift, width: length })));
    const free = boxes.filter(isFree);
    const isOwn = (box) => points.every((other) => distance(box, other) >= distance(box, { x, y }));
    const box = free.find(isOwn) ?? free[0] ?? boxes[+(x > width / 2)];
    taken.push(box);
    return [
      Math.abs(box.y - y) > 10 && svg("line",
        { class: "leader", x1: x, y1: y, x2: box.x > x ? x + 9 : x - 9, y2: box.y }),
      svg("text", { class: `name ${flagged ? "flagged" : ""}`, x: box.x, y: box.y + 4 }, name),
    ];
  });
}

// A place is one of a ranking's, with a `name` and whether it is `chosen`. A `source` has `bytes`.
function plot(places, limit, source, width) {
  const height = places.length > 1 ? 340 : 260;
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const [x, sizes] = sizeAxis([...places, source].filter(Boolean).map(({ bytes }) => bytes), width);
  const [y, kls] = klAxis([limit, ...places.map((place) => place.kl_mean)], height);
  const points = places.map((place) => ({ ...place, x: x(place.bytes), y: y(place.kl_mean) }));
  const frontier = points.filter((point) => point.on_frontier).sort((a, b) => a.x - b.x);
  const steps = frontier.map((at, i) => (i ? `H${at.x}V${at.y}` : `M${at.x} ${at.y}`)).join("");
  const label = (at, anchor, text) => svg("text", { ...at, "text-anchor": anchor }, text);
  const across = (kl, kind = "") =>
    svg("line", { class: kind, x1: MARGIN.left, x2: right, y1: y(kl), y2: y(kl) });
  const limitLabel = { x: right - 140, y: y(limit) - 9, width: 140 };
  const sourceX = source && x(source.bytes);
  return svg("svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "KL against size" },
    svg("rect",
      { x: MARGIN.left, y: y(limit), width: right - MARGIN.left, height: bottom - y(limit) }),
    kls.map((kl) =>
      [across(kl), label({ x: MARGIN.left - 6, y: y(kl) + 4 }, "end", digits(1)(kl))]),
    sizes.map((bytes) => [
      svg("line", { x1: x(bytes), x2: x(bytes), y1: MARGIN.top, y2: bottom + 4 }),
      x(bytes) < width - 24 && label({ x: x(bytes), y: bottom + 16 }, "middle", size(bytes, tick)),
    ]),
    label({ x: (MARGIN.left + right) / 2, y: height - 4 }, "middle", "Size of the weights"),
    label({ transform: `translate(10 ${bottom / 2}) rotate(-90)` }, "middle",
      "Mean KL (lower is closer to the source)"),
    across(limit, "limit"),
    label({ x: right - 4, y: y(limit) - 5 }, "end", `good enough below ${tick(limit)}`),
    source && [
      svg("line", { class: "leader", x1: sourceX, x2: sourceX, y1: y(limit), y2: bottom }),
      label({ x: sourceX - 5, y: bottom - 6 }, "end", "the source's size"),
    ],
    places.length > 1 && svg("path", { d: `${steps}H${right}` }),
    nameLabels(points, [limitLabel], width, height),
    points.map((point) => [
      point.chosen && svg("circle", { class: "chosen", cx: point.x, cy: point.y, r: 10 }),
      svg("circle",
        { class: `point ${point.on_frontier ? "frontier" : ""} ${point.flagged ? "flagged" : ""}`,
          cx: point.x, cy: point.y, r: 5 },
        svg("title", {}, `${point.path}: ${size(point.bytes)}, KL ${figure(point.kl_mean)}`)),
    ]));
}
