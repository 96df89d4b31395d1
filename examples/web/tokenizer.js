// Reads a tokenizer.json of BERT's kind (WordPiece) or GPT-2's (byte-level BPE).

const PUNCTUATION = "\\p{P}!-/:-@\\[-`{-~";
const BERT_WORDS = new RegExp(`[${PUNCTUATION}]|[^\\p{White_Space}${PUNCTUATION}]+`, "gu");
const GPT2_WORDS =
  /'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\p{White_Space}\p{L}\p{N}]+|\p{White_Space}+(?!\P{White_Space})|\p{White_Space}+/gu;
const IDEOGRAPHS =
  /[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\u{20000}-\u{2a6df}\u{2a700}-\u{2b81f}\u{2b920}-\u{2ceaf}\u{2f800}-\u{2fa1f}]/gu;

// A byte-level vocabulary spells each byte as a printable character.
let standIn = 256;
const SPELLINGS = Array.from({ length: 256 }, (_, byte) => {
  const isPrintable = (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
  return String.fromCharCode(isPrintable ? byte : standIn++);
});
const spelled = (word) => Array.from(new TextEncoder().encode(word), (b) => SPELLINGS[b]).join("");

// Each stage turns its settings into a function.
const NORMALIZERS = {
  none: () => (text) => text,
  BertNormalizer: (settings) => (text) => {
    if (settings.clean_text) text = text.replace(/(?![\t\n\r])[\p{Cc}\p{Cf}\p{Co}\ufffd]/gu, "");
    if (settings.handle_chinese_chars) text = text.replace(IDEOGRAPHS, " $& ");
    if (settings.strip_accents ?? settings.lowercase) {
      text = text.normalize("NFD").replace(/\p{Mn}/gu, "");
    }
    // One by one, or a final sigma would get its own form.
    return settings.lowercase ? Array.from(text, (c) => c.toLowerCase()).join("") : text;
  },
};

const SPLITTERS = {
  BertPreTokenizer: () => (text) => text.match(BERT_WORDS) ?? [],
  Digits: (settings) => (text) =>
    text.split(settings.individual_digits ? /(\p{N})/u : /(\p{N}+)/u).filter(Boolean),
  ByteLevel: (settings) => (text) => {
    if (settings.add_prefix_space && !text.startsWith(" ")) text = ` ${text}`;
    return (settings.use_regex === false ? [text] : text.match(GPT2_WORDS)).map(spelled);
  },
  Sequence: ({ pretokenizers }) => {
    const splitters = pretokenizers.map((settings) => stage(SPLITTERS, settings));
    return (text) => splitters.reduce((words, split) => words.flatMap(split), [text]);
  },
};

const MODELS = {
  WordPiece(settings) {
    const ids = new Map(Object.entries(settings.vocab));
    const unknown = [ids.get(settings.unk_token)];
    return (word) => {
      const letters = [...word];
      if (letters.length > settings.max_input_chars_per_word) return unknown;
      const found = [];
      for (let start = 0, end; start < letters.length; start = end) {
        const prefix = start ? settings.continuing_subword_prefix : "";
        const id = () => ids.get(prefix + letters.slice(start, end).join(""));
        for (end = letters.length; end > start && id() === undefined;) end--;
        if (end === start) return unknown;
        found.push(id());
      }
      return found;
    };
  },
  BPE({ vocab, merges, ignore_merges }) {
    const ids = new Map(Object.entries(vocab));
    const ranks = new Map(merges.map((pair, rank) => [[pair].flat().join(" "), rank]));
    return (word) => {
      if (ignore_merges && ids.has(word)) return [ids.get(word)];
      const pieces = [...word].filter((piece) => ids.has(piece));
      for (;;) {
        const pairs = pieces
          .slice(1)
          .map((next, at) => ranks.get(`${pieces[at]} ${next}`) ?? Infinity);
        const best = pairs.reduce((a, b) => Math.min(a, b), Infinity);
        if (best === Infinity) return pieces.map((piece) => ids.get(piece));
        const at = pairs.indexOf(best);
        pieces.splice(at, 2, pieces[at] + pieces[at + 1]);
      }
    };
  },
};

const FRAMES = {
  none: () => (ids) => ids,
  ByteLevel: () => (ids) => ids,
  TemplateProcessing: (settings) => (ids) =>
    settings.single.flatMap(({ SpecialToken }) =>
      SpecialToken ? settings.special_tokens[SpecialToken.id].ids : ids,
    ),
};

function stage(kinds, settings) {
  const kind = settings?.type ?? "none";
  if (!Object.hasOwn(kinds, kind)) throw new Error(`this example's tokenizer has no ${kind}`);
  return kinds[kind](settings);
}

export class Tokenizer {
  /** `definition` is a parsed tokenizer.json. Its padding and truncation are ignored. */
  constructor(definition) {
    this.normalize = stage(NORMALIZERS, definition.normalizer);
    this.split = stage(SPLITTERS, definition.pre_tokenizer);
    this.lookUp = stage(MODELS, definition.model);
    this.frame = stage(FRAMES, definition.post_processor);
    this.added = new Map(definition.added_tokens.map(({ content, id }) => [content, id]));
    const escaped = [...this.added.keys()]
      .sort((a, b) => b.length - a.length)
      .map((content) => content.replace(/[^\w]/g, "\\$&"));
    this.addedPattern = new RegExp(`(${escaped.join("|") || "(?!)"})`);
    this.tokens = new Map(Object.entries(definition.model.vocab).map(([token, id]) => [id, token]));
    for (const [content, id] of this.added) this.tokens.set(id, spelled(content));
  }

  /** The ids of a text, of which at most `limit` are kept before the special tokens are added. */
  encode(text, limit = Infinity) {
    const ids = text
      .split(this.addedPattern)
      .filter(Boolean)
      .flatMap(
        (part) => this.added.get(part) ?? this.split(this.normalize(part)).flatMap(this.lookUp),
      );
    return this.frame(ids.slice(0, limit));
  }

  /** The UTF-8 of a byte-level token, which may be only a part of a character. */
  bytes(id) {
    return Uint8Array.from(this.tokens.get(id) ?? "", (letter) => SPELLINGS.indexOf(letter));
  }
}
