// When an update removes or disables what has the keyboard's focus, the focus stays at that part of the page.

let trail = []; // the focused element, then those around it

document.addEventListener("focusin", (event) => (trail = event.composedPath().filter((node) => node.matches)));
document.addEventListener("pointerdown", () => (trail = []));

function keepFocus() {
  const [focused, ...around] = trail;
  if (!focused || (focused.isConnected && !focused.disabled && focused.checkVisibility({ visibilityProperty: true }))) return;
  // Never another button, which a second press of Enter would then set off.
  const nearest = around.find((element) => element.isConnected && element.checkVisibility({ visibilityProperty: true }));
  if (!nearest.hasAttribute("tabindex")) nearest.tabIndex = -1;
  nearest.focus({ preventScroll: true });
}

new MutationObserver(keepFocus).observe(document.body, {
  subtree: true,
  childList: true,
  attributeFilter: ["disabled", "data-settled"],
});
