// Shows growing text with a little Markdown: code blocks, headings, `code` and **bold**.
// It works on offsets, so that every character can still be traced to its token.

import { html } from "./dom.js";

const FENCED = / *(?<fence>`{3,})(?<language>[^`\n]*)\n(?<code>[^]*?)(?:^ *\k<fence>`* *$|(?![^]))/;
const HEADING = /#{1,6} +(?<heading>.+)/;
const PARAGRAPH = /(?<lines>.*\S.*(?:\n(?! *```|#{1,6} ).*\S.*)*)/;
const BLOCK = new RegExp(`^(?:${FENCED.source}|${HEADING.source}|${PARAGRAPH.source})`, "dgm");
const INLINE = /`([^`\n]+)`|\*\*([^*\s][^*\n]*)\*\*/dg;

export class Prose {
  text = "";
  element = html("div", { class: "prose" });
  #sources = []; // of each block on show

  /** `paint(start, end)` gives the nodes for a stretch of the text. */
  render(paint) {
    const blocks = [...this.text.matchAll(BLOCK)];
    // Finished blocks stay as they are, so they can be selected and clicked during a stream.
    let kept = 0;
    while (kept < blocks.length && blocks[kept][0] === this.#sources[kept]) kept++;
    for (const stale of [...this.element.children].slice(kept)) stale.remove();
    for (const block of blocks.slice(kept)) this.element.append(this.#block(block, paint));
    this.#sources = blocks.map((block) => block[0]);
  }

  #block({ groups, indices }, paint) {
    const { code, heading, lines } = indices.groups;
    if (!code) return html(heading ? "h3" : "p", {}, this.#inline(...(heading ?? lines), paint));
    const caption = html("figcaption", {}, groups.language.trim(), copyButton(groups.code));
    return html("figure", {}, caption, html("pre", {}, paint(...code)));
  }

  #inline(start, end, paint) {
    const nodes = [];
    let done = start;
    for (const { indices } of this.text.slice(start, end).matchAll(INLINE)) {
      const [whole, code, bold] = indices.map((span) => span?.map((offset) => start + offset));
      const inner = code ? html("code", {}, paint(...code)) : html("b", {}, this.#inline(...bold, paint));
      nodes.push(paint(done, whole[0]), inner);
      done = whole[1];
    }
    return [...nodes, paint(done, end)].flat();
  }
}

function copyButton(text) {
  if (!navigator.clipboard) return ""; // as over plain HTTP, beyond localhost
  const button = html("button", {}, "Copy");
  button.onclick = async () => {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
  };
  return button;
}
