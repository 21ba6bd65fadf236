// A log-log scatter plot on a canvas. Points that share a pixel are drawn once, so any number is quick.

const MARGIN = { left: 52, right: 16, top: 12, bottom: 40 };
const TONE_ORDER = ["skip", "info", "good", "warn", "bad"]; // the last is drawn on top

function toneColor(tone) {
  const probe = document.body.appendChild(document.createElement("i"));
  probe.style.color = `var(--${tone})`;
  const color = getComputedStyle(probe).color;
  probe.remove();
  return color;
}

// Each tone has its own shape as well as its colour.
function marker(pen, tone, x, y, size) {
  if (tone === "bad") return pen.rect(x - size, y - size, 2 * size, 2 * size);
  if (tone === "warn") {
    pen.moveTo(x, y - 1.3 * size);
    pen.lineTo(x + 1.2 * size, y + size);
    pen.lineTo(x - 1.2 * size, y + size);
    return pen.closePath();
  }
  pen.arc(x, y, size, 0, 2 * Math.PI);
}

function logAxis(values, log, from, to) {
  let low = Infinity;
  let high = -Infinity;
  for (const value of values) {
    if (value < low) low = value;
    if (value > high) high = value;
  }
  low = Math.floor(log(low));
  high = Math.max(Math.ceil(log(high)), low + 1);
  const place = (power) => from + ((power - low) / (high - low)) * (to - from);
  const step = Math.ceil((high - low) / Math.max(1, Math.abs(to - from) / 44));
  const ticks = [];
  for (let power = low; power <= high; power += step) ticks.push([power, place(power)]);
  return { ticks, at: (value) => place(log(value)) };
}

// Returns the points drawn, as {index, x, y}, for the pointer to find.
function scatter(canvas, indices, xOf, yOf, toneOf) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  pen.fillStyle = toneColor("soft");
  pen.strokeStyle = toneColor("line");
  pen.textAlign = "center";
  pen.textBaseline = "middle";
  if (!indices.length) {
    pen.fillText("None of these variations has an error to plot.", width / 2, height / 2);
    return [];
  }
  const xs = indices.map(xOf);
  const ys = indices.map(yOf);
  const bottom = height - MARGIN.bottom;
  const across = logAxis(xs, Math.log2, MARGIN.left + 10, width - MARGIN.right - 10);
  const up = logAxis(ys, Math.log10, bottom, MARGIN.top);
  pen.fillText("terms summed for each output", (MARGIN.left + width) / 2, height - 9);
  pen.beginPath();
  for (const [power, x] of across.ticks) {
    pen.moveTo(Math.round(x) + 0.5, MARGIN.top);
    pen.lineTo(Math.round(x) + 0.5, bottom);
    pen.fillText(power < 17 ? (2 ** power).toLocaleString("en") : `2^${power}`, x, bottom + 14);
  }
  pen.textAlign = "right";
  for (const [power, y] of up.ticks) {
    pen.moveTo(MARGIN.left, Math.round(y) + 0.5);
    pen.lineTo(width - MARGIN.right, Math.round(y) + 0.5);
    pen.fillText(power >= -3 && power <= 2 ? (10 ** power).toFixed(Math.max(0, -power)) : `1e${power}`, MARGIN.left - 6, y);
  }
  pen.stroke();

  const size = indices.length > 2000 ? 2 : 4;
  const cell = indices.length > 2000 ? 3 : 1;
  const layers = new Map(TONE_ORDER.map((tone) => [tone, new Map()]));
  indices.forEach((index, place) => {
    const x = across.at(xs[place]);
    const y = up.at(ys[place]);
    const key = Math.round(x / cell) * 4096 + Math.round(y / cell);
    const layer = layers.get(toneOf(index));
    if (!layer.has(key)) layer.set(key, { index, x, y });
  });
  pen.globalAlpha = 0.75;
  for (const [tone, layer] of layers) {
    pen.fillStyle = toneColor(tone);
    for (const { x, y } of layer.values()) {
      pen.beginPath();
      marker(pen, tone, x, y, size);
      pen.fill();
    }
  }
  return [...layers.values()].flatMap((layer) => [...layer.values()]);
}

function nearest(points, x, y) {
  let best = null;
  let reach = 12;
  for (const point of points) {
    const distance = Math.hypot(point.x - x, point.y - y);
    if (distance <= reach) [best, reach] = [point, distance];
  }
  return best;
}

