// The page's data, and the decoding of the frames that report/frames.py encodes.
export const data = JSON.parse(document.getElementById("data").textContent);
export const FLAGS = { ground: 1, obstacle: 2, moving: 4, different: 8 };

const decodeBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
const decodedFrames = new Map();

async function decode(frame) {
  const inflate = (text) => new Response(new Blob([decodeBase64(text)]).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
  return {
    ...frame,
    xyz: Float32Array.from(new Int16Array(decodeBase64(frame.xyz).buffer), (value) => value * data.resolution),
    labels: decodeBase64(frame.labels),
    flags: decodeBase64(frame.flags),
    grid: frame.grid && { ...frame.grid, values: new Int8Array(await inflate(frame.grid.values)) },
  };
}

// Resolves to `frame` with typed arrays in place of its base64 strings.
export function decodeFrame(frame) {
  if (!decodedFrames.has(frame)) decodedFrames.set(frame, decode(frame));
  return decodedFrames.get(frame);
}

// The item with the least cost; undefined if no cost is finite.
export function findMinimum(items, getCost) {
  let [best, minCost] = [undefined, Infinity];
  for (const item of items) {
    const cost = getCost(item);
    if (cost < minCost) [best, minCost] = [item, cost];
  }
  return best;
}

export const findNearestFrame = (scanIndex) => findMinimum(data.frames, (frame) => Math.abs(frame.index - scanIndex)) ?? data.frames[0];
export const findObject = (frame, key) => frame.objects.find((box) => box.key === key);
