export class DelegateError extends Error {
  name = "DelegateError";
}
export class FormatError extends DelegateError {
  name = "FormatError";
}
export class InputError extends DelegateError {
  name = "InputError";
}
export class UnsupportedError extends DelegateError {
  name = "UnsupportedError";
}
export class DeviceError extends DelegateError {
  name = "DeviceError";
}

/** @param {any} error */
export const reasonOf = (error) => String(error?.message ?? error).trim();
