// Connects the controls, the URL and the picture.
import { DEFAULT_VIEW } from "camera";
import { data, decodeFrame, findMinimum, findNearestFrame } from "frames";
import { listenToGestures } from "gestures";
import { COLOR_MODES } from "palette";
import { createElement, getElement, showCaption, showCursors, showLegend, showObjectList, showSelection, toMapCells } from "panels";
import { drawFrame } from "picture";
import { applyFragment, focusSelection, formatFragment, isShown, LAYERS, state } from "state";

const PLAY_INTERVAL = 200; // ms
const URL_DELAY = 120; // ms; browsers limit the rate of history updates
const [viewer, slider, colorSelect, playButton] = ["viewer", "time", "color", "play"].map(getElement);
let [isDrawPending, urlTimer, playTimer] = [false, null, null];

// Redraws at the next animation frame. The viewer is busy until the picture and the URL are current.
function update({ writesUrl = true } = {}) {
  viewer.ariaBusy = true;
  clearTimeout(urlTimer);
  if (isDrawPending) return;
  isDrawPending = true;
  requestAnimationFrame(async () => {
    const source = state.frame;
    const frame = await decodeFrame(source);
    isDrawPending = false;
    if (source !== state.frame) return update();
    showLegend(drawFrame(frame));
    for (const show of [showCaption, showObjectList, showSelection, showCursors]) show(frame);
    [slider.value, colorSelect.value] = [frame.index, state.color];
    for (const name of LAYERS.keys()) getElement(name).checked = isShown(name);
    urlTimer = setTimeout(() => {
      if (writesUrl) history.replaceState(null, "", formatFragment());
      viewer.ariaBusy = false;
    }, URL_DELAY);
  });
}

function change(values) {
  Object.assign(state, values);
  update();
}

function revealFrame(frame) {
  change({ frame });
  viewer.scrollIntoView({ block: "nearest" });
}

const stepFrame = (offset) => change({ frame: data.frames.at((data.frames.indexOf(state.frame) + offset) % data.frames.length) });

colorSelect.append(...[...COLOR_MODES].map(([value, { title }]) => createElement("option", { value }, title)));
colorSelect.onchange = () => change({ color: colorSelect.value });
for (const [id, title] of LAYERS) {
  const onchange = ({ target }) => {
    state.hiddenLayers[target.checked ? "delete" : "add"](id);
    update();
  };
  getElement("layers").append(createElement("label", {}, createElement("input", { id, type: "checkbox", checked: true, onchange }), ` ${title}`));
}
getElement("reset").onclick = () => change({ view: DEFAULT_VIEW });
getElement("top").onclick = () => change({ view: { ...state.view, yaw: 0, pitch: Math.PI / 2 } });
slider.oninput = () => change({ frame: findNearestFrame(Number(slider.value)) });
playButton.onclick = () => {
  playTimer = playTimer ? clearInterval(playTimer) : setInterval(stepFrame, PLAY_INTERVAL, 1);
  playButton.textContent = playTimer ? "Pause" : "Play";
};
getElement("objects").onclick = ({ target }) => {
  state.objectKey = target.closest("button")?.value ?? state.objectKey;
  focusSelection();
  update();
};
for (const plot of document.querySelectorAll("#plots svg")) {
  plot.onclick = ({ clientX }) => {
    const { left, width } = plot.getBoundingClientRect();
    revealFrame(findNearestFrame(((clientX - left) / width) * data.scanCount - 0.5));
  };
}
getElement("map")?.addEventListener("click", ({ clientX, clientY, currentTarget }) => {
  const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(currentTarget.getScreenCTM().inverse());
  const getDistance = ([column, row]) => Math.hypot(column - x, row - y);
  revealFrame(findMinimum(data.frames, ({ mapPosition }) => (mapPosition ? getDistance(toMapCells(mapPosition)) : Infinity)) ?? state.frame);
});
window.onkeydown = (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey || event.target === colorSelect) return;
  if (event.key === "Escape") change({ objectKey: "" });
  const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!offset) return;
  event.preventDefault();
  stepFrame(offset);
};
window.onhashchange = () => {
  applyFragment(location.hash);
  revealFrame(state.frame);
};
window.onresize = () => update({ writesUrl: false });
listenToGestures(update);
applyFragment(location.hash);
update({ writesUrl: false });
if (location.hash) viewer.scrollIntoView({ block: "nearest" });
