// What the two pages share.

export const $ = (id) => document.getElementById(id);

export function say(text) {
  $("status").textContent = text;
}

addEventListener("error", (event) => say(event.message));
addEventListener("unhandledrejection", (event) => say(event.reason.message));

/** Loads a folder that build.py wrote, and shows the progress. */
export async function loadModel(name) {
  try {
    const { load } = await import(`./models/${name}/delegate.js`).catch(() => {
      throw new Error(`The model is missing. Run: python examples/web/build.py ${name}`);
    });
    return await load(`./models/${name}/`, {
      onProgress(loaded, total) {
        $("progress").value = loaded / total;
        say(loaded < total ? `Loading ${Math.round(total / 1e6)} MB` : "Preparing the weights");
      },
    });
  } finally {
    $("progress").hidden = true;
  }
}

export const int64 = (values, shape) => ({ data: BigInt64Array.from(values, BigInt), shape });
