// What the viewer shows, and its form in the URL's fragment.
import { clampView, DEFAULT_VIEW } from "camera";
import { data, findNearestFrame, findObject } from "frames";
import { COLOR_MODES, hasBoxReference } from "palette";

const hasSource = (source) => data.frames.some((frame) => frame.objects.some((box) => box.source === source));
// The layers that some frame has, with their titles. A layer of boxes is named as their source.
export const LAYERS = new Map(
  [
    ["detected", "boxes", hasSource("detected")],
    ["reference", `against ${data.reference?.name}`, hasBoxReference],
    ["unknown", "unknown", hasSource("unknown")],
    ["predicted", "predicted", hasSource("predicted")],
    ["grid", "grid", data.frames.some((frame) => frame.grid)],
    ["negative", "drops", data.frames.some((frame) => frame.negativeObstacles.length)],
    ["blocked", "blocked sectors", data.frames.some((frame) => frame.blockedSectors.length)],
    ["captions", "captions", data.frames.some((frame) => frame.objects.length)],
  ].flatMap(([name, title, isPresent]) => (isPresent ? [[name, title]] : [])),
);
const VIEW_KEYS = Object.keys(DEFAULT_VIEW);
const FOCUS_DISTANCE = 18; // meters

export const state = { frame: data.frames[0], color: COLOR_MODES.keys().next().value, hiddenLayers: new Set(), objectKey: "", view: DEFAULT_VIEW };
export const isShown = (layer) => LAYERS.has(layer) && !state.hiddenLayers.has(layer);

export function focusSelection() {
  const box = findObject(state.frame, state.objectKey);
  if (!box) return;
  const [x, y, z] = box.center;
  state.view = { ...state.view, x, y, z, distance: Math.max(FOCUS_DISTANCE, 2 * box.size[0]) };
  state.hiddenLayers.delete(box.source);
  if (box.isMatched === false) state.hiddenLayers.delete("reference");
}

export function formatFragment() {
  const view = VIEW_KEYS.map((key) => Number(state.view[key].toFixed(3))).join("_");
  return `#${new URLSearchParams({ scan: state.frame.index, color: state.color, hide: [...state.hiddenLayers].join("_"), object: state.objectKey, view })}`;
}

// A value that is absent or invalid stays as it is. An object with no view is focused.
export function applyFragment(fragment) {
  const values = new URLSearchParams(fragment.slice(1));
  if (values.has("scan")) state.frame = findNearestFrame(Number(values.get("scan")));
  if (COLOR_MODES.has(values.get("color"))) state.color = values.get("color");
  if (values.has("hide")) state.hiddenLayers = new Set(values.get("hide").split("_").filter((name) => LAYERS.has(name)));
  state.objectKey = values.get("object") ?? state.objectKey;
  const view = values.get("view")?.split("_").map(Number);
  if (view?.length === VIEW_KEYS.length && view.every(Number.isFinite)) {
    state.view = clampView(Object.fromEntries(VIEW_KEYS.map((key, index) => [key, view[index]])));
  } else if (values.has("object")) {
    focusSelection();
  }
}
