// An orbit camera. A view is { yaw, pitch } in radians, { distance } in meters and the target's { x, y, z }.
export const DEFAULT_VIEW = { yaw: 0.25, pitch: 0.7, distance: 42, x: 0, y: 0, z: 0 };
export const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
const FOCAL_LENGTH = 1.1; // in image heights
const MIN_DEPTH = 0.3; // meters
const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

export const clampView = (view) => ({ ...view, pitch: clamp(view.pitch, 0.02, Math.PI / 2), distance: clamp(view.distance, 2, 600) });

// Moves the target so that the ground follows a drag, which is given in image heights.
export function panView(view, right, down) {
  const scale = view.distance / FOCAL_LENGTH;
  const [left, forward] = [right * scale, (down * scale) / Math.max(Math.sin(view.pitch), 0.3)];
  const [cos, sin] = [Math.cos(view.yaw), Math.sin(view.yaw)];
  return { ...view, x: view.x + forward * cos - left * sin, y: view.y + forward * sin + left * cos };
}

export class Camera {
  constructor({ yaw, pitch, distance, x, y, z }, width, height) {
    const [cos, sin] = [Math.cos(yaw), Math.sin(yaw)];
    this.forward = [cos * Math.cos(pitch), sin * Math.cos(pitch), -Math.sin(pitch)];
    this.right = [sin, -cos, 0];
    this.up = [cos * Math.sin(pitch), sin * Math.sin(pitch), Math.cos(pitch)];
    this.eye = [x, y, z].map((value, axis) => value - distance * this.forward[axis]);
    Object.assign(this, { width, height, focalLength: FOCAL_LENGTH * height });
  }

  // [column, row, depth] of a point; null if it is behind the camera.
  project(x, y, z) {
    const offset = [x - this.eye[0], y - this.eye[1], z - this.eye[2]];
    const depth = dot(offset, this.forward);
    const scale = this.focalLength / depth;
    return depth < MIN_DEPTH ? null : [this.width / 2 + dot(offset, this.right) * scale, this.height / 2 - dot(offset, this.up) * scale, depth];
  }

  // The direction through a pixel, which is linear in `column` and `row`.
  getRay(column, row) {
    const [right, up] = [(column - this.width / 2) / this.focalLength, (this.height / 2 - row) / this.focalLength];
    return this.forward.map((value, axis) => value + right * this.right[axis] + up * this.up[axis]);
  }
}
