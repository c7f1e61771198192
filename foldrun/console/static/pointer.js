// Tells whether an update has put a gate's button where the reader was about to press something else.

const BUTTONS = "[data-decides] button";
const TOUCH_REACTION_MS = 800;
const places = new WeakMap();
let pointer = null;
let pointedAt = null; // the button under the mouse before the update
let intruder = null;
let isTouch = false;

const buttonAt = (at) => (at && document.elementFromPoint(at.x, at.y)?.closest(BUTTONS)) ?? null;

// Browsers send a move of no distance when the page shifts under a resting mouse.
document.addEventListener("pointermove", ({ clientX: x, clientY: y, pointerType }) => {
  if (pointerType === "touch" || (pointer?.x === x && pointer?.y === y)) return;
  pointer = { x, y };
  if (buttonAt(pointer) !== intruder) intruder = null;
});

document.addEventListener("pointerdown", ({ pointerType }) => (isTouch = pointerType === "touch"));

document.addEventListener("updating", () => {
  pointedAt = buttonAt(pointer);
  for (const button of document.querySelectorAll(BUTTONS)) {
    places.set(button, { ...places.get(button), top: button.getBoundingClientRect().top });
  }
});

document.addEventListener("updated", () => {
  const now = buttonAt(pointer);
  if (now !== pointedAt) intruder = now;
  for (const button of document.querySelectorAll(BUTTONS)) {
    const { top } = button.getBoundingClientRect();
    if (!(Math.abs(top - places.get(button)?.top) < 8)) places.set(button, { top, movedAt: performance.now() });
  }
});

// A finger does not hover, so for a touch it is enough that the button moved a moment ago.
export function hasJustMoved(click) {
  const button = click.target.closest("button");
  if (click.detail === 0) return false; // the keyboard acts on the focus, which an update never hands to a button
  if (isTouch) return performance.now() - places.get(button)?.movedAt < TOUCH_REACTION_MS;
  const hasMoved = button === intruder;
  intruder = null;
  return hasMoved;
}
