// Every color of the picture. The legend is built from the same entries, so the two agree.
import { data, FLAGS } from "frames";

const makeEntry = (name, color, dash = []) => ({ name, color, dash });
const UNLABELED = makeEntry("unlabeled", "#59616d");
const RAMP = ["#7b4fd6", "#3f8fe0", "#2cc4b0", "#9bdc4a", "#ffe84a"];
const HEIGHT_EDGES = [-2.5, -1.3, 0, 2]; // meters from the sensor

// `field` is what a frame needs for the mode. `classify` gives the index of a point's entry.
const ALL_COLOR_MODES = {
  class: {
    title: "class",
    field: "class",
    entries: data.pointClasses.map(([name, color]) => makeEntry(name, color)),
    classify: (label) => label,
  },
  difference: {
    title: `difference from ${data.reference?.name}`,
    field: "different",
    entries: [makeEntry("same, or not scored", "#8793a3"), makeEntry(data.reference?.different_points, "#ff2020")],
    classify: (label, flags) => (flags & FLAGS.different ? 1 : 0),
  },
  terrain: {
    title: "ground or obstacle",
    field: "ground",
    entries: [makeEntry("ground", "#5fbf77"), makeEntry("obstacle", "#ffa94d")],
    classify: (label, flags) => [FLAGS.ground, FLAGS.obstacle].findIndex((flag) => flags & flag),
  },
  motion: {
    title: "motion",
    field: "moving",
    entries: [makeEntry("static", "#8793a3"), makeEntry("moving", "#ffe84a")],
    classify: (label, flags) => (flags & FLAGS.moving ? 1 : 0),
  },
  confidence: {
    title: "confidence",
    field: "confidence",
    entries: ["under 0.25", "0.25 to 0.5", "0.5 to 0.75", "0.75 to 0.875", "over 0.875"].map((name, index) => makeEntry(name, RAMP[index])),
    classify: (label, flags) => (flags >> 4 >= 14 ? 4 : flags >> 6),
  },
  height: {
    title: "height from the sensor",
    entries: RAMP.map((color, index) => makeEntry(index < HEIGHT_EDGES.length ? `up to ${HEIGHT_EDGES[index]} m` : "higher", color)),
    classify: (label, flags, z) => HEIGHT_EDGES.findLastIndex((edge) => z > edge) + 1,
  },
};
const hasField = (frame, field) => !field || frame.fields.includes(field);
export const COLOR_MODES = new Map(Object.entries(ALL_COLOR_MODES).filter(([, mode]) => data.frames.some((frame) => hasField(frame, mode.field))));

// A function from a point's index in the decoded `frame` to its entry.
export function makePointClassifier(frame, modeName) {
  const { field, entries, classify } = COLOR_MODES.get(modeName);
  const notAvailable = { ...UNLABELED, name: "not available in this scan" };
  if (!hasField(frame, field)) return () => notAvailable;
  return (index) => entries[classify(frame.labels[index], frame.flags[index], frame.xyz[3 * index + 2])] ?? UNLABELED;
}

export const GRID = { free: makeEntry("free", "#16352b"), occupied: makeEntry("occupied", "#7a3030"), unknown: makeEntry("unknown", "#1b1e25") };
export const NEGATIVE_OBSTACLE = makeEntry("negative obstacle (a drop)", "#ff3df2");
export const BLOCKED_SECTOR = makeEntry("blocked sector", "#ff7a1a");
export const PATH = makeEntry("sensor and its path", "#ffffff");

const BOX_CLASSES = new Map(data.boxClasses.map(([name, color]) => [name, makeEntry(name, color)]));
const UNKNOWN_BOX = makeEntry("unknown obstacle", "#8f98a5");
const PREDICTED_BOX = makeEntry("predicted while unseen", "#c9b8ff", [2, 3]);
const MATCHED_BOX = makeEntry(data.reference?.matched, "#56d364");
const UNMATCHED_BOX = makeEntry(data.reference?.unmatched, "#ff4d4d");
const MISSING_BOX = makeEntry(data.reference?.missing, "#ffd23f", [6, 3]);
const UNSCORED_BOX = makeEntry("not scored", "#6fa8dc");
const REFERENCE_BOX = makeEntry(`other boxes of ${data.reference?.name}`, "#d5dae1", [3, 5]);
export const hasBoxReference = data.frames.some((frame) => frame.objects.some((box) => box.source === "reference" || box.isMatched !== null));

// While the reference is shown, a detection has the color of its outcome, and otherwise of its class.
export function getBoxEntry(box, showsReference) {
  if (box.source === "unknown") return UNKNOWN_BOX;
  if (box.source === "predicted") return PREDICTED_BOX;
  if (box.source === "reference") return box.isMatched === false ? MISSING_BOX : REFERENCE_BOX;
  if (!showsReference) return BOX_CLASSES.get(box.class);
  return box.isMatched === null ? UNSCORED_BOX : box.isMatched ? MATCHED_BOX : UNMATCHED_BOX;
}
