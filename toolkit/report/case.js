"use strict";
const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function startViewer(slide) {
  const MAX_ZOOM = 4; // screen pixels for a scanned one
  const CLOSE_UP = 130; // tiles larger than this on screen are outlined, to leave the cells clear
  const viewer = byId("viewer");
  const [shown, opacity, smooth] = ["shown", "opacity", "smooth"].map(byId);
  const layers = ["tissue", "overlay", "marks"].map((id) => byId(id).getContext("2d"));
  const [tissue, overlay, marks] = layers;
  const [left, top, width, height] = slide.box;
  const clear = (slide.palette.length - 1) / 2;
  const [single, smoothed] = [slide.shade, slide.smoothedShade].map((shade) => {
    const strength = (tile) => Math.abs(shade[tile] - clear);
    const coloured = [...shade.keys()].filter(strength).sort((a, b) => strength(a) - strength(b));
    return { shade, coloured };
  });
  const images = [...document.querySelectorAll("img[data-box]")];
  const pointers = new Map();
  const view = { x: 0, y: 0, zoom: 1 }; // the centre, in level-0 pixels
  let [pictures, tile, prototype, waiting, moved] = [[], null, null, false, false];

  const fitZoom = () => Math.min(viewer.clientWidth / width, viewer.clientHeight / height);

  function moveTo(x, y, zoom) {
    view.zoom = clamp(zoom, fitZoom(), Math.max(MAX_ZOOM, fitZoom()));
    view.x = clamp(x, left, left + width);
    view.y = clamp(y, top, top + height);
    moved = true;
    redraw();
  }

  function fit() {
    moveTo(left + width / 2, top + height / 2, 0);
    moved = false;
  }

  const pan = (dx, dy) => moveTo(view.x + dx / view.zoom, view.y + dy / view.zoom, view.zoom);

  /** The point that lies (dx, dy) from the viewer's centre stays where it is. */
  function zoomBy(factor, [dx, dy] = [0, 0]) {
    const before = view.zoom;
    moveTo(view.x, view.y, before * factor);
    pan(dx * (view.zoom / before - 1), dy * (view.zoom / before - 1));
  }

  function fromCentre(event) {
    const box = viewer.getBoundingClientRect();
    return [event.clientX - box.x - box.width / 2, event.clientY - box.y - box.height / 2];
  }

  /** A box of the slide in whole canvas pixels, so that neighbours meet. Null if out of sight. */
  function onCanvas(x, y, w, h) {
    const { width: across, height: down } = tissue.canvas;
    const zoom = view.zoom * devicePixelRatio;
    const [x0, x1] = [x, x + w].map((at) => Math.round((at - view.x) * zoom + across / 2));
    const [y0, y1] = [y, y + h].map((at) => Math.round((at - view.y) * zoom + down / 2));
    if (x1 < 0 || y1 < 0 || x0 > across || y0 > down) return null;
    return [x0, y0, Math.max(x1 - x0, 1), Math.max(y1 - y0, 1)];
  }

  const tileBox = (at) => onCanvas(slide.x[at], slide.y[at], slide.extent, slide.extent);

  function redraw() {
    if (!waiting) requestAnimationFrame(draw);
    waiting = true;
  }

  function draw() {
    waiting = false;
    for (const { canvas } of layers) {
      canvas.width = Math.round(viewer.clientWidth * devicePixelRatio); // which also clears it
      canvas.height = Math.round(viewer.clientHeight * devicePixelRatio);
    }
    drawTissue();
    drawOverlay();
    drawMarks();
    drawScale();
    viewer.classList.add("drawn");
  }

  /** Finer pictures are decoded only when the overview runs out of pixels. */
  function drawTissue() {
    tissue.imageSmoothingQuality = "high";
    for (const picture of pictures) {
      const box = onCanvas(...picture.box);
      if (box) tissue.drawImage(picture.image, ...box);
      if (view.zoom * devicePixelRatio <= 1.2 * pictures[0].detail) break;
    }
  }

  function drawOverlay() {
    overlay.canvas.style.opacity = shown.checked ? opacity.value / 100 : 0;
    const rim = slide.extent * view.zoom > CLOSE_UP ? Math.round(8 * devicePixelRatio) : 0;
    overlay.fillStyle = slide.unscored;
    overlay.fillRect(...(onCanvas(...slide.box) ?? [0, 0, 0, 0]));
    for (const box of slide.x.map((_, at) => tileBox(at))) if (box) overlay.clearRect(...box);
    const { shade, coloured } = smooth.checked ? smoothed : single;
    for (const at of coloured) {
      const box = tileBox(at);
      if (!box) continue;
      overlay.fillStyle = slide.palette[shade[at]];
      overlay.clearRect(...box); // tiles may overlap
      overlay.fillRect(...box);
      if (rim) overlay.clearRect(box[0] + rim, box[1] + rim, box[2] - 2 * rim, box[3] - 2 * rim);
    }
  }

  function drawMarks() {
    if (prototype !== null) {
      marks.fillStyle = "#fffc";
      marks.fillRect(0, 0, marks.canvas.width, marks.canvas.height);
      slide.prototype.forEach((own, at) => {
        const box = own === prototype && tileBox(at);
        if (box) marks.clearRect(...box);
      });
    }
    const box = tile !== null && tileBox(tile);
    if (!box) return;
    for (const [colour, thickness] of [["#fff", 4], ["#1c2430", 2]]) {
      marks.strokeStyle = colour;
      marks.lineWidth = thickness * devicePixelRatio;
      marks.strokeRect(...box);
    }
  }

  function drawScale() {
    const perPixel = (slide.mpp ?? 1) / view.zoom;
    const power = 10 ** Math.floor(Math.log10(120 * perPixel));
    const length = power * [5, 2, 1].find((step) => step * power <= 120.001 * perPixel);
    const [label, bar] = byId("scale").children;
    const metric = length < 1000 ? `${length} µm` : `${length / 1000} mm`;
    label.textContent = slide.mpp ? metric : `${length} pixels`;
    bar.style.width = `${length / perPixel}px`;
  }

  function describe(at) {
    const group = slide.prototype.length ? `, prototype ${slide.prototype[at] + 1}` : "";
    byId("readout").value = at < 0 ? "" : `This tile alone: ${slide.value[at]}${group}`;
  }

  function tileUnder([dx, dy]) {
    const inside = (at, start) => at >= start && at < start + slide.extent;
    const [x, y] = [view.x + dx / view.zoom, view.y + dy / view.zoom];
    return slide.x.findIndex((start, at) => inside(x, start) && inside(y, slide.y[at]));
  }

  function choose(button) {
    for (const other of document.querySelectorAll("[data-tile], [data-prototype]")) {
      other.ariaPressed = other === button;
    }
    [tile, prototype] = ["tile", "prototype"].map((key) => JSON.parse(button?.dataset[key] ?? null));
    if (tile === null) fit();
    else {
      const side = Math.min(viewer.clientWidth, viewer.clientHeight);
      const half = slide.extent / 2;
      moveTo(slide.x[tile] + half, slide.y[tile] + half, side / (slide.span * slide.extent));
    }
    describe(tile ?? -1);
    viewer.scrollIntoView({ block: "nearest" });
  }

  function changeOpacity(step) {
    opacity.value = +opacity.value + step;
    shown.checked = true;
    redraw();
  }

  viewer.onpointerdown = (event) => {
    if (event.target.closest("button") || event.button) return;
    viewer.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, fromCentre(event));
    describe(tileUnder(fromCentre(event)));
  };
  viewer.onpointermove = (event) => {
    const [now, before] = [fromCentre(event), pointers.get(event.pointerId)];
    if (!before) return describe(tileUnder(now));
    const other = [...pointers.values()].find((point) => point !== before);
    pointers.set(event.pointerId, now);
    pan((before[0] - now[0]) / pointers.size, (before[1] - now[1]) / pointers.size);
    if (!other) return;
    const gap = ([x, y]) => Math.hypot(x - other[0], y - other[1]) || 1;
    zoomBy(gap(now) / gap(before), [(now[0] + other[0]) / 2, (now[1] + other[1]) / 2]);
  };
  viewer.onpointerup = viewer.onpointercancel = (event) => pointers.delete(event.pointerId);
  viewer.ondblclick = (event) => event.target.closest("button") || zoomBy(2, fromCentre(event));
  viewer.onwheel = (event) => {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
    zoomBy(Math.exp(-pixels / (event.ctrlKey ? 100 : 400)), fromCentre(event));
  };

  const anywhere = {
    "+": () => zoomBy(1.5),
    "=": () => zoomBy(1.5),
    "-": () => zoomBy(1 / 1.5),
    0: fit,
    o: () => shown.click(),
    s: () => smooth.click(),
    "[": () => changeOpacity(-10),
    "]": () => changeOpacity(10),
    escape: () => choose(null),
  };
  const arrows = { ArrowLeft: [-80, 0], ArrowRight: [80, 0], ArrowUp: [0, -80], ArrowDown: [0, 80] };
  document.onkeydown = (event) => {
    if ((event.ctrlKey && !event.altKey) || event.metaKey) return; // AltGr types brackets
    const step = viewer.contains(event.target) && !event.altKey && arrows[event.key];
    const action = step ? () => pan(...step) : anywhere[event.key.toLowerCase()];
    if (!action) return;
    event.preventDefault();
    action();
  };

  byId("zoom-in").onclick = () => zoomBy(2);
  byId("zoom-out").onclick = () => zoomBy(0.5);
  byId("fit").onclick = fit;
  shown.onchange = smooth.onchange = redraw;
  opacity.oninput = () => changeOpacity(0);
  for (const button of document.querySelectorAll("[data-tile], [data-prototype]")) {
    button.onclick = () => choose(button.ariaPressed === "true" && tile === null ? null : button);
  }

  window.onload = () => {
    pictures = images.map((image) => {
      const box = image.dataset.box.split(" ").map(Number);
      return { image, box, detail: image.naturalWidth / box[2] };
    });
    pictures = [pictures[0], ...pictures.slice(1).sort((a, b) => a.detail - b.detail)];
    viewer.style.setProperty("--header", `${document.querySelector("header").offsetHeight}px`);
    new ResizeObserver(() => (moved ? redraw() : fit())).observe(viewer);
    viewer.focus({ preventScroll: true });
  };
  return view;
}

const view = byId("data") && startViewer(JSON.parse(byId("data").textContent));
