// Page state is immutable, so a reference to any part of it is a stable snapshot.

/** Freeze `value` recursively and return it. */
export function deepFreeze(value) {
  if (value && typeof value === "object" && !Object.isFrozen(value))
    Object.values(Object.freeze(value)).forEach(deepFreeze);
  return value;
}

/** Return whether `a` and `b` are equal as JSON, ignoring key order and treating undefined as null. */
export function isDeepEqual(a, b) {
  if (a === b || !a || !b || typeof a !== "object" || typeof b !== "object") return (a ?? null) === (b ?? null);
  return Object.keys({ ...a, ...b }).every((key) => isDeepEqual(a[key], b[key]));
}
