import { FormatError, reasonOf } from "./errors.js";

const VERSIONS = [1, 2];

/**
 * @template T
 * @param {URL} url @param {RequestInit} options @param {(response: Response) => Promise<T>} read
 */
async function fetched(url, options, read) {
  try {
    const response = await fetch(url, options);
    if (!response.ok) throw new Error(`the server answered ${response.status}`);
    return await read(response);
  } catch (error) {
    throw new FormatError(`could not load ${url}: ${reasonOf(error)}`);
  }
}

/** @type {(folder: URL) => Promise<Manifest>} */
export function fetchManifest(folder) {
  return fetched(new URL("delegate.json", folder), { cache: "no-cache" }, async (response) => {
    const manifest = await response.json();
    if (manifest?.format !== "delegate-web") throw new Error("`delegate web` did not write it");
    if (VERSIONS.includes(manifest.version)) return manifest;
    throw new Error(`it is of version ${manifest.version}; use the delegate.js that is beside it`);
  });
}

/**
 * @param {URL} folder @param {FileEntry} entry @param {AbortSignal} signal
 * @param {(bytes: number) => void} advance
 */
export function fetchFile(folder, entry, signal, advance) {
  return fetched(new URL(entry.file, folder), { signal }, async (response) => {
    const content = new Uint8Array(entry.bytes);
    const reader = response.body?.getReader();
    let length = 0;
    for (let piece; (piece = (await reader?.read())?.value); length += piece.length) {
      if (length + piece.length > entry.bytes) throw new Error("it is damaged: it is too long");
      content.set(piece, length);
      advance(piece.length);
    }
    const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", content));
    const hex = Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
    if (hex !== entry.sha256) throw new Error("it is damaged: its checksum differs");
    return content;
  });
}
