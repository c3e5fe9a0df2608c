// Draws one frame on the canvas, and finds the object under the pointer.
import { Camera } from "camera";
import { data, findMinimum } from "frames";
import { BLOCKED_SECTOR, COLOR_MODES, getBoxEntry, GRID, makePointClassifier, NEGATIVE_OBSTACLE, PATH } from "palette";
import { drawGrid, drawPoints } from "raster";
import { isShown, state } from "state";

export const canvas = document.getElementById("view");
const context = canvas.getContext("2d");
const FOOTPRINT = [[1, 1], [1, -1], [-1, -1], [-1, 1], [1, 1]];
const MIN_ARROW_SPEED = 0.5; // m/s
const PICK_MARGIN = 5; // CSS pixels
let drawnBoxes = []; // each a box and its bounds in CSS pixels

export const getObjectName = (box) => `${box.class} ${box.track ?? ""}`.trim();
export const getSpeed = (box) => box.velocity && Math.hypot(...box.velocity);
// The boxes of the layers that are shown: differences first, then detections, each by range.
export function listVisibleBoxes(frame) {
  const getRank = (box) => (box.isMatched === false && isShown("reference") ? 0 : 1 + ["detected", "predicted", "unknown", "reference"].indexOf(box.source));
  return frame.objects.filter((box) => isShown(box.source)).sort((a, b) => getRank(a) - getRank(b) || Math.hypot(...a.center) - Math.hypot(...b.center));
}

// Starts a path through the polylines, and returns their projected vertices.
function tracePolylines(camera, polylines) {
  context.beginPath();
  return polylines.flatMap((points) => {
    const vertices = points.map((point) => camera.project(...point));
    vertices.forEach((vertex, index) => vertex && context[vertices[index - 1] ? "lineTo" : "moveTo"](vertex[0], vertex[1]));
    return vertices.filter(Boolean);
  });
}

function strokePath({ color, dash }, lineWidth) {
  Object.assign(context, { strokeStyle: color, lineWidth }).setLineDash(dash);
  context.stroke();
}

// Returns the box's bounds as [left, top, right, bottom].
function drawBox(camera, box, entry, isSelected) {
  const [[x, y, z], cos, sin] = [box.center, Math.cos(box.yaw), Math.sin(box.yaw)];
  const getCorner = (...signs) => {
    const [forward, left, up] = signs.map((sign, axis) => (sign * box.size[axis]) / 2);
    return [x + forward * cos - left * sin, y + forward * sin + left * cos, z + up];
  };
  const vertices = tracePolylines(camera, [
    ...[-1, 1].map((zSign) => FOOTPRINT.map((signs) => getCorner(...signs, zSign))),
    ...FOOTPRINT.slice(1).map((signs) => [getCorner(...signs, -1), getCorner(...signs, 1)]),
    ...(box.source === "unknown" ? [] : [[getCorner(0, 0, 1), getCorner(1, 0, 1)]]),
  ]);
  if (isSelected) strokePath({ color: "#ffffffa0", dash: [] }, 6);
  strokePath(entry, isSelected || (box.isMatched === false && isShown("reference")) ? 2.4 : box.source === "detected" ? 1.6 : 1);
  if (box.source !== "reference" && getSpeed(box) > MIN_ARROW_SPEED) {
    tracePolylines(camera, [[box.center, box.center.map((value, axis) => value + box.velocity[axis])]]);
    strokePath({ ...entry, dash: [] }, 1);
  }
  const [columns, rows] = [0, 1].map((axis) => vertices.map((vertex) => vertex[axis]));
  return [Math.min(...columns), Math.min(...rows), Math.max(...columns), Math.max(...rows)];
}

// A caption that would overlap an earlier one is left out. The selection's is first.
function drawCaptions() {
  const rectangles = [];
  const isSelected = ({ box }) => box.key === state.objectKey;
  const isNotable = ({ box }) => isShown("captions") && (box.source === "detected" || box.isMatched === false);
  Object.assign(context, { font: "12px system-ui", textBaseline: "middle" });
  for (const { box, entry, bounds } of [...drawnBoxes.filter(isSelected), ...drawnBoxes.filter(isNotable)]) {
    const text = box.isMatched === false && isShown("reference") ? `${getObjectName(box)}: ${entry.name}` : getObjectName(box);
    const width = context.measureText(text).width + 8;
    const [left, top] = [(bounds[0] + bounds[2] - width) / 2, bounds[1] - 19];
    if (rectangles.some((other) => left < other.left + other.width && other.left < left + width && Math.abs(top - other.top) < 17)) continue;
    rectangles.push({ left, top, width });
    context.fillStyle = isSelected({ box }) ? "#ffffff" : "#0b0d10c0";
    context.fillRect(left, top, width, 16);
    context.fillStyle = isSelected({ box }) ? "#000000" : entry.color;
    context.fillText(text, left + 4, top + 8.5);
  }
}

function drawRaster(frame, scale) {
  const camera = new Camera(state.view, canvas.width, canvas.height);
  const image = context.createImageData(canvas.width, canvas.height);
  const pixels = new Uint32Array(image.data.buffer);
  const pointSize = Math.round((state.view.distance < 25 ? 3 : 2) * scale);
  const [hasGrid, hasDrops] = [isShown("grid") && frame.grid, isShown("negative") && frame.negativeObstacles.length];
  if (hasGrid) drawGrid(pixels, camera, frame.grid);
  const entries = drawPoints(pixels, camera, frame.xyz, makePointClassifier(frame, state.color), pointSize);
  if (hasDrops) drawPoints(pixels, camera, frame.negativeObstacles.flat(), () => NEGATIVE_OBSTACLE, pointSize + 1);
  context.putImageData(image, 0, 0);
  const modeEntries = COLOR_MODES.get(state.color).entries;
  const pointEntries = entries.size && (entries.size > 1 || modeEntries.includes([...entries][0])) ? new Set([...modeEntries, ...entries]) : entries;
  return { Points: [...pointEntries], Grid: hasGrid ? Object.values(GRID) : [], Other: hasDrops ? [NEGATIVE_OBSTACLE] : [] };
}

// Draws the decoded `frame`. Returns the palette entries that it used, by the legend's row.
export function drawFrame(frame) {
  const scale = Math.min(window.devicePixelRatio, 2);
  [canvas.width, canvas.height] = [canvas.clientWidth, canvas.clientHeight].map((size) => Math.max(Math.round(size * scale), 1));
  const { Points, Grid, Other } = drawRaster(frame, scale);
  const camera = new Camera(state.view, canvas.clientWidth, canvas.clientHeight);
  context.scale(scale, scale);
  if (isShown("blocked") && frame.blockedSectors.length) {
    tracePolylines(camera, frame.blockedSectors);
    context.fillStyle = `${BLOCKED_SECTOR.color}38`;
    context.fill();
    strokePath(BLOCKED_SECTOR, 1.5);
    Other.push(BLOCKED_SECTOR);
  }
  tracePolylines(camera, [data.path.map((point) => point.map((value, axis) => value - frame.position[axis]))]);
  strokePath(PATH, 1.5);
  const sensor = camera.project(0, 0, 0);
  context.fillStyle = PATH.color;
  if (sensor) context.fillRect(sensor[0] - 4, sensor[1] - 4, 8, 8);
  drawnBoxes = listVisibleBoxes(frame).reverse().map((box) => {
    const entry = getBoxEntry(box, isShown("reference"));
    return { box, entry, bounds: drawBox(camera, box, entry, box.key === state.objectKey) };
  }).reverse().filter(({ bounds }) => bounds.every(Number.isFinite));
  drawCaptions();
  return { Points, Boxes: [...new Set(drawnBoxes.map(({ entry }) => entry))], Grid, Other: [...Other, PATH] };
}

// The smallest box around a position in CSS pixels. A matched box of the reference yields to its detection.
export function pickBox(x, y) {
  const getCost = ({ box, bounds: [left, top, right, bottom] }) => {
    const isInside = x > left - PICK_MARGIN && x < right + PICK_MARGIN && y > top - PICK_MARGIN && y < bottom + PICK_MARGIN;
    return isInside ? (right - left) * (bottom - top) * (box.source === "reference" && box.isMatched !== false ? 10 : 1) : Infinity;
  };
  return findMinimum(drawnBoxes, getCost)?.box;
}
