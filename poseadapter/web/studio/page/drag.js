// Pointer drags, shared by the canvas and the plan view.

const DRAG_THRESHOLD = 3; // pixels

/** On a press in `area`, call `createHandler(downEvent)`, then call its result for each movement, then `onEnd`. */
export function listenForDrags(area, createHandler, onEnd) {
  area.onpointerdown = (downEvent) => {
    if (downEvent.button || !downEvent.isPrimary) return;
    downEvent.preventDefault();
    const onDrag = createHandler(downEvent);
    let isDragging = false;
    area.onpointermove = (event) => {
      isDragging ||= Math.hypot(event.clientX - downEvent.clientX, event.clientY - downEvent.clientY) > DRAG_THRESHOLD;
      if (!isDragging) return;
      area.setPointerCapture(downEvent.pointerId);
      onDrag?.(event);
    };
    window.onpointerup = window.onpointercancel = () => {
      area.onpointermove = window.onpointerup = window.onpointercancel = null;
      onEnd(downEvent);
    };
  };
}
