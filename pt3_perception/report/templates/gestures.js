// Turns the mouse, the wheel and touches on the canvas into changes of the view and the selection.
import { clampView, panView } from "camera";
import { canvas, pickBox } from "picture";
import { state } from "state";

const MAX_CLICK_DISTANCE = 4; // CSS pixels; a longer movement is a drag
const PIXELS_PER_RADIAN = 200;

export function listenToGestures(update) {
  const pointers = new Map(); // the last position of each pressed pointer
  let dragDistance = 0;
  const zoom = (factor) => (state.view = clampView({ ...state.view, distance: state.view.distance * factor }));
  const getPinchDistance = ([a, b] = [...pointers.values()]) => Math.hypot(a[0] - b[0], a[1] - b[1]) || 1;

  canvas.onpointerdown = (event) => {
    if (!pointers.size) dragDistance = 0;
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, [event.clientX, event.clientY]);
  };
  canvas.onpointermove = (event) => {
    const previous = pointers.get(event.pointerId);
    if (!previous) return void (canvas.style.cursor = pickBox(event.offsetX, event.offsetY) ? "pointer" : "");
    const [right, down] = [event.clientX - previous[0], event.clientY - previous[1]];
    const pinchDistance = pointers.size === 2 && getPinchDistance();
    pointers.set(event.pointerId, [event.clientX, event.clientY]);
    dragDistance += Math.hypot(right, down);
    if (pinchDistance) zoom(pinchDistance / getPinchDistance());
    if (pinchDistance || event.shiftKey || event.buttons !== 1) {
      const height = canvas.clientHeight * pointers.size;
      state.view = panView(state.view, right / height, down / height);
    } else {
      state.view = clampView({ ...state.view, yaw: state.view.yaw - right / PIXELS_PER_RADIAN, pitch: state.view.pitch + down / PIXELS_PER_RADIAN });
    }
    update();
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => pointers.delete(event.pointerId);
  canvas.onclick = (event) => {
    if (dragDistance > MAX_CLICK_DISTANCE) return;
    state.objectKey = pickBox(event.offsetX, event.offsetY)?.key ?? "";
    update();
  };
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onwheel = (event) => {
    event.preventDefault();
    zoom(Math.exp(event.deltaY / 600));
    update();
  };
}
