// The text around the picture. Users' names enter the page only as text nodes.
import { data, findMinimum, findObject } from "frames";
import { getBoxEntry } from "palette";
import { getObjectName, getSpeed, listVisibleBoxes } from "picture";
import { isShown, state } from "state";

export const getElement = (id) => document.getElementById(id);
export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createSwatch({ color, dash }, isFilled) {
  const style = `color: ${color}; border-style: ${dash.length ? "dashed" : "solid"}`;
  return createElement("span", { className: isFilled ? "swatch filled" : "swatch", style });
}

const formatRange = (box) => `${Math.hypot(box.center[0], box.center[1]).toFixed(1)} m`;

export function showLegend(entriesByRow) {
  const rows = Object.entries(entriesByRow).filter(([, entries]) => entries.length).map(([title, entries]) => {
    const items = entries.map((entry) => createElement("span", {}, createSwatch(entry, title !== "Boxes"), entry.name));
    return createElement("div", { className: "legend", id: `legend-${title.toLowerCase()}` }, createElement("span", { className: "muted" }, `${title}:`), ...items);
  });
  getElement("legend").replaceChildren(...rows);
}

export function showCaption(frame) {
  const boxes = frame.boxCount === null ? "" : `${frame.boxCount} ${frame.boxCount === 1 ? "box" : "boxes"}`;
  const parts = [`scan ${frame.index}`, boxes, frame.state.replace("_", " "), frame.xyz.length ? "" : "no points stored"];
  getElement("caption").textContent = parts.filter(Boolean).join(", ");
  getElement("problems").textContent = frame.problems.length ? `(${frame.problems.join("; ")})` : "";
}

// The list is kept while its content is the same, so that it keeps its focus and scroll position.
let listedKeys = "";
export function showObjectList(frame) {
  const [boxes, list] = [listVisibleBoxes(frame), getElement("objects")];
  const keys = JSON.stringify([frame.index, ...state.hiddenLayers]);
  if (keys !== listedKeys) {
    listedKeys = keys;
    list.replaceChildren(...boxes.map((box) => {
      const entry = getBoxEntry(box, isShown("reference"));
      const isDifference = box.isMatched === false && isShown("reference");
      const note = isDifference ? entry.name : { predicted: "predicted", reference: `in ${data.reference?.name}` }[box.source];
      const name = createElement("span", {}, createSwatch(entry, false), getObjectName(box), note ? `: ${note}` : "");
      return createElement("button", { value: box.key }, name, createElement("span", { className: "muted" }, formatRange(box)));
    }));
  }
  for (const button of list.children) button.ariaPressed = button.value === state.objectKey;
}

export function showSelection(frame) {
  const [panel, box] = [getElement("selection"), findObject(frame, state.objectKey)];
  const frames = state.objectKey ? data.frames.filter((other) => findObject(other, state.objectKey)) : [];
  if (!frames.length) return panel.replaceChildren(createElement("span", { className: "muted" }, "Click an object, in the picture or in this list."));
  const title = createElement("b", {}, getObjectName(box ?? findObject(frames[0], state.objectKey)));
  if (!box) {
    const nearest = findMinimum(frames, (other) => Math.abs(other.index - frame.index));
    return panel.replaceChildren(title, " is not in this scan. ", createElement("a", { href: `#scan=${nearest.index}` }, `Go to scan ${nearest.index}`));
  }
  const isScored = data.reference && (box.isMatched !== null || isShown("reference"));
  const outcome = box.source === "reference" && box.isMatched !== false ? `in ${data.reference.name}` : getBoxEntry(box, true).name;
  const values = {
    class: box.class,
    id: box.track ?? "not tracked",
    is: box.source === "detected" && !isScored ? "detected" : outcome,
    score: box.score?.toFixed(2),
    speed: box.velocity && `${getSpeed(box).toFixed(1)} m/s`,
    range: formatRange(box),
    size: `${box.size.map((side) => side.toFixed(1)).join(" × ")} m`,
    scans: `${frames[0].index} to ${frames.at(-1).index}`,
  };
  const rows = Object.entries(values).filter(([, text]) => text).flatMap(([name, text]) => [createElement("dt", { className: "muted" }, name), createElement("dd", {}, text)]);
  panel.replaceChildren(title, createElement("dl", {}, ...rows));
}

// Moves the cursors of the plots and of the map to `frame`.
export function showCursors(frame) {
  for (const figure of document.querySelectorAll("#plots figure")) {
    const value = frame.measures[figure.dataset.measure];
    figure.querySelector("line").setAttribute("transform", `translate(${(frame.index + 0.5) / data.scanCount})`);
    figure.querySelector("output").textContent = `scan ${frame.index}: ${value === undefined ? "not measured" : Number(value.toFixed(value < 10 ? 3 : 1))}`;
  }
  if (!data.map) return;
  getElement("map-cursor").style.display = frame.mapPosition ? "" : "none";
  if (frame.mapPosition) getElement("map-cursor").setAttribute("transform", `translate(${toMapCells(frame.mapPosition)})`);
}

export const toMapCells = ([x, y]) => [x - data.map.corner[0], data.map.corner[1] - y].map((offset) => offset / data.map.cellSize);
