// Draws the occupancy grid and the points into pixels, with a depth buffer. It needs no WebGL.
import { dot } from "camera";
import { GRID } from "palette";

const packedColors = new Map();
function packColor({ color }) {
  if (!packedColors.has(color)) {
    const channels = [1, 3, 5].map((offset) => parseInt(color.slice(offset, offset + 2), 16));
    packedColors.set(color, new Uint32Array(Uint8Array.of(...channels, 255).buffer)[0]);
  }
  return packedColors.get(color);
}

// Intersects each pixel's ray with the grid's plane.
export function drawGrid(pixels, camera, { pose, resolution, shape: [rowCount, columnCount], values }) {
  const [xAxis, yAxis, normal, origin] = [0, 1, 2, 3].map((column) => pose.slice(0, 3).map((row) => row[column]));
  const toGrid = (vector) => [xAxis, yAxis, normal].map((axis) => dot(axis, vector) / resolution);
  const [eyeX, eyeY, eyeZ] = toGrid(camera.eye.map((value, axis) => value - origin[axis]));
  const [free, occupied, unknown] = [GRID.free, GRID.occupied, GRID.unknown].map(packColor);
  const [stepX, stepY, stepZ] = toGrid(camera.right.map((value) => value / camera.focalLength));
  for (let row = 0; row < camera.height; row++) {
    const [rayX, rayY, rayZ] = toGrid(camera.getRay(0.5, row + 0.5));
    for (let column = 0; column < camera.width; column++) {
      const depth = -eyeZ / (rayZ + column * stepZ);
      const x = eyeX + depth * (rayX + column * stepX);
      const y = eyeY + depth * (rayY + column * stepY);
      if (!(depth > 0 && x >= 0 && y >= 0 && x < columnCount && y < rowCount)) continue;
      const value = values[(y | 0) * columnCount + (x | 0)];
      pixels[row * camera.width + column] = value < 0 ? unknown : value ? occupied : free;
    }
  }
}

// `xyz` is flat, and `size` is a point's side in pixels. Returns the entries that the points have.
export function drawPoints(pixels, camera, xyz, getEntry, size) {
  const depths = new Float32Array(pixels.length).fill(Infinity);
  const entries = new Set();
  for (let index = 0; 3 * index < xyz.length; index++) {
    const entry = getEntry(index);
    entries.add(entry);
    const projected = camera.project(xyz[3 * index], xyz[3 * index + 1], xyz[3 * index + 2]);
    if (!projected) continue;
    const [left, top, color] = [Math.round(projected[0] - size / 2), Math.round(projected[1] - size / 2), packColor(entry)];
    for (let row = Math.max(top, 0); row < Math.min(top + size, camera.height); row++) {
      for (let column = Math.max(left, 0); column < Math.min(left + size, camera.width); column++) {
        const offset = row * camera.width + column;
        if (projected[2] >= depths[offset]) continue;
        pixels[offset] = color;
        depths[offset] = projected[2];
      }
    }
  }
  return entries;
}
