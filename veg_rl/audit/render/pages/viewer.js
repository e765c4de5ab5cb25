// The trajectory viewer. Its state is the address: #examples?group=mode1&call=harmful&item=7.
// Text reaches the page only as text nodes, so nothing that a model or a user wrote is ever parsed.

const byId = (id) => document.getElementById(id);
const letters = atob(byId("data").textContent);
const packed = new Uint8Array(letters.length);
for (let at = 0; at < letters.length; at++) packed[at] = letters.charCodeAt(at); // much faster than `from`
const unpacked = new Response(packed).body.pipeThrough(new DecompressionStream("gzip"));
const { items, failures, groups, kinds } = await new Response(unpacked).json();
const pictures = JSON.parse(byId("pictures").textContent);
const form = byId("filters");
const list = byId("list");
const PAGE = 100;
const SIDES = form.elements.group_before ? ["_before", ""] : [""]; // what the filters of each rollout end in
const MARKED = ["harmful", "wasted", "saturated", "malformed", "tool error", "tiny crop", "repeated crop"];
const ENDINGS = { call_limit: "it hit the call limit", token_limit: "it ran out of tokens", no_answer: "none could be parsed" };

function make(tag, classes, ...children) {
  const element = document.createElement(tag);
  if (classes) element.className = classes;
  element.append(...children.flat(2).filter((child) => child || child === 0));
  return element;
}

const letter = (index) => String.fromCharCode(65 + index);
const outcome = (correct) => (correct ? "right" : "wrong");
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const armName = (name) => name.replace("_", " ");
const clipped = (answer) => answer?.replace(/(.{80}).+/s, "$1…") ?? "no answer";
const measure = (item) => (item.options.length ? "gap" : "likelihood");

const withAttributes = (element, attributes) => {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
};
const swapName = (index, at) => `${index + 1}${at < 26 ? letter(at).toLowerCase() : `.${at + 1}`}`;

// One item.

function picture(number, alt) {
  if (!pictures[number]) return make("div", "absent", "no picture");
  const image = Object.assign(new Image(), { alt, src: `data:image/webp;base64,${pictures[number]}` });
  image.onload = () => image.classList.toggle("exact", image.naturalWidth <= 64);
  return image;
}

// Regions are { box, kind, name }. Equal ones share a box and a label.
function drawn(regions, [width, height]) {
  const merged = {};
  for (const { box, kind, name } of regions) (merged[[kind, box]] ??= { box, kind, names: new Set() }).names.add(name);
  const taken = [];
  const onGold = ([x, y]) => regions.some(({ kind, box }) => kind === "evidence" && box[0] <= x * width && x * width <= box[2] && box[1] <= y * height && y * height <= box[3]);
  const layers = Object.values(merged).map(({ box: [x1, y1, x2, y2], kind, names }) => {
    const [xs, ys] = [[x1 / width, x2 / width], [y1 / height, y2 / height]];
    const box = make("div", `box ${kind}`);
    const shares = { left: xs[0], top: ys[0], width: xs[1] - xs[0], height: ys[1] - ys[0] };
    for (const [side, share] of Object.entries(shares)) box.style[side] = `${100 * share}%`;
    if (kind === "evidence") return [box];
    // The label takes the first corner that is clear of the other labels and of the evidence, or else the clearest.
    const corners = [[0, 0], [1, 1], [1, 0], [0, 1]].map(([right, low]) => {
      const middle = [xs[right] + (right ? -0.04 : 0.04), ys[low] + (low ? -0.025 : 0.025)];
      const room = Math.min(onGold(middle) ? 0.08 : 0.1, ...taken.map(([x, y]) => Math.hypot(x - middle[0], 1.6 * (y - middle[1]))));
      return { middle, room, style: { x: xs[right], y: ys[low], right, low } };
    });
    const corner = corners.reduce((best, each) => (each.room > best.room ? each : best));
    taken.push(corner.middle);
    const label = make("b", `tag ${kind}`, [...names].join(", "));
    for (const [name, value] of Object.entries(corner.style)) label.style.setProperty(`--${name}`, value);
    return [box, label];
  });
  return layers.flat();
}

function photo(item, rollout, at) {
  const [width, height] = item.sizes[at];
  const here = (places, kind, name) => places.filter(([image]) => image === at).map(([, box]) => ({ box, kind, name }));
  const regions = [
    ...rollout.calls.flatMap((call, index) => here(call.places, "call", index + 1)),
    ...rollout.calls.flatMap((call, index) => call.swaps.flatMap((swap, n) => here(swap.places, swap.kind === "random" ? "swap" : "alike", swapName(index, n)))),
    ...here(item.evidence, "evidence"),
  ];
  const name = item.images.length > 1 && `${item.video ? "Frame" : "Image"} ${at + 1}`;
  const frame = make("div", "photo", picture(item.images[at], name || "The question's image"), drawn(regions, item.sizes[at]));
  Object.assign(frame.style, { aspectRatio: `${width} / ${height}`, width: `min(100%, ${(24 * width) / height}rem)` });
  return name ? make("div", "note", frame, name) : frame;
}

function photos(item, rollout) {
  const absent = { 0: "No room was left for these pictures; see --page-mb. ", null: "An image file is gone or has changed. " };
  const notes = new Set(item.images.map((image) => absent[pictures[image]]));
  const has = (kind) => rollout.calls.some((call) => call.swaps.some((swap) => swap.kind === kind));
  const legend = [
    rollout.calls.some((call) => call.places.length) && "Pink: calls. ", has("random") && "Thin dashes: their random crops. ",
    has("look-alike") && "Blue: look-alikes. ", item.evidence.length > 0 && "Green: the gold box.",
  ];
  const layout = item.images.length === 1 ? "" : item.video ? "photos frames" : "photos";
  return make("figure", "", make("div", layout, item.images.map((_, at) => photo(item, rollout, at))), make("figcaption", "note", [...notes], legend));
}

function beliefs(item, rollout, marked) {
  const names = [measure(item), ...item.options.map((_, index) => letter(index))];
  const cell = (name, text, share) => {
    const element = withAttributes(make("td", name === item.gold || name === "likelihood" ? "gold" : "", text), { "data-column": name });
    element.style.setProperty("--p", `${100 * (share ?? 0)}%`);
    return element;
  };
  const rows = rollout.readings.map((reading, at) =>
    make(
      "tr", marked.includes(at - 1) && "marked", withAttributes(make("th", "", at ? `after call ${at}` : "at first"), { scope: "row" }),
      cell(names[0], rollout.gaps[at], item.options.length ? 0 : reading?.[0]),
      names.slice(1).map((name, index) => cell(name, reading ? `${Math.round(100 * reading[index])}%` : "–", reading?.[index])),
    ));
  const header = make("tr", "", make("td"), names.map((name) => withAttributes(make("th", "", name), { scope: "col" })));
  return make("div", item.options.length > 4 && "scroll", make("table", "beliefs", make("thead", "", header), make("tbody", "", rows)));
}

function crops(item, rollout, call, index, marked) {
  const probed = rollout.readings.length > 0;
  const text = (result) => result.text !== null && (result.text.trim() ? withAttributes(make("pre", "", result.text), { tabindex: 0 }) : make("p", "note", "(no text)"));
  const got = (result) => result.text !== null && [make("p", "note", "The model got:"), text(result)];
  const crop = (result, kind, name) =>
    make(
      "figure", result.input ? `${kind} input` : kind, result.input && make("p", "note", "The tool’s input:"),
      make("div", result.views.length > 1 && "several", result.views.map((view) => picture(view, `Crop ${name}`))), got(result),
      make("figcaption", "", make("b", "", name), ` ${kind}`, probed && `, ${measure(item)} ${result.gap}`),
    );
  const veg = call.tags.includes("passed through") ? "its tool takes no region" : probed && `VEG ${call.veg}`;
  const chips = MARKED.filter((kind) => call.tags.includes(kind)).map((kind) => [" ", make("span", `chip ${kind === "harmful" ? kind : ""}`, kind)]);
  return make(
    "div", marked.includes(index) ? "step marked" : "step",
    make("p", "called", make("b", "", `Call ${index + 1}`), ` (${call.tool})`, veg && `: ${veg}`, chips),
    call.note && make("pre", "error", make("b", "", call.dropped ? "Not shown to the model" : "The error that the model got"), call.note),
    call.views.length > 0 ? make("div", "crops", crop(call, "real", index + 1), call.swaps.map((swap, n) => crop(swap, swap.kind, swapName(index, n)))) : !call.note && text(call),
  );
}

function story(item, rollout, marked) {
  const answer = rollout.answer === null ? `No answer: ${ENDINGS[rollout.ending]}.` : `It answered ${rollout.answer}, which is ${outcome(rollout.correct)}.`;
  const arms = rollout.arms.map(([name, said, correct, calls]) => `${armName(name)}: ${clipped(said)} (${outcome(correct)}, ${counted(calls, "call")})`);
  const steps = rollout.calls.map((call, index) => crops(item, rollout, call, index, marked));
  const jumps = marked.map((index) => [" ", Object.assign(make("button", "", `call ${index + 1}`), { onclick: () => arrive(withAttributes(steps[index], { tabindex: -1 })) })]);
  const summary = make(
    "div", "", make("p", "why", rollout.group && [make("b", "", `${groups[rollout.group]}. `), `${rollout.why} `], answer),
    marked.length > 0 && make("p", "jumps", "Highlighted:", jumps),
    rollout.readings.length > 0 && beliefs(item, rollout, marked),
  );
  return make(
    "section", rollout.group, rollout.title && make("h4", "", rollout.title),
    make("div", "overview", photos(item, rollout), summary),
    rollout.turns.map((text, turn) => [make("pre", "turn", text), ...steps.filter((_, index) => rollout.calls[index].turn === turn)]),
    arms.length > 0 && make("p", "note", `Other arms. ${arms.join("; ")}.`),
  );
}

function showItem(item, state) {
  byId("item").hidden = !item;
  if (!item) return byId("item").replaceChildren();
  const options = item.options.map((text, index) => (letter(index) === item.gold ? make("li", "gold", `${text} ✓`) : make("li", "", text)));
  const asked = make(
    "div", "question", make("p", "note", [item.id, item.category].filter(Boolean).join(" · ")), make("h3", "", item.question),
    options.length ? make("ol", "", options) : make("p", "gold", `Gold answer: ${item.gold}`),
  );
  const pointed = Number(state.get("mark")) - 1; // by a point of the scatter
  const marked = (rollout, side) => (rollout.calls[pointed] ? [pointed] : selectedCalls(item, side, state) ?? []);
  byId("item").replaceChildren(asked, make("div", "rollouts", item.rollouts.map((rollout, side) => story(item, rollout, marked(rollout, side)))));
}

// The filters.

// The indices of the calls that the filters select in one of an item's rollouts, or null if they ask for no call.
function selectedCalls(item, side, state) {
  const wanted = [state.get(`call${SIDES[side]}`), !SIDES[side] && state.get("among")].filter(Boolean);
  return wanted.length ? item.rollouts[side].calls.flatMap((call, index) => (wanted.every((tag) => call.tags.includes(tag)) ? [index] : [])) : null;
}

const mixed = new Set(items.map(measure)).size > 1;
// Each filter: whether an item passes it, and the words for it. `selectedCalls` tests those on calls.
const FILTERS = {
  only: [(item, value) => item.only.includes(value), (value) => value],
  category: [(item, value) => item.category === value, (value) => `category ${value}`],
  reading: [(item, value) => measure(item) === value, (value) => (value === "gap" ? "with options" : "free text")],
  search: [(item, value) => `${item.id} ${item.question}`.toLowerCase().includes(value.trim().toLowerCase()), (value) => `with “${value.trim()}”`],
};
SIDES.forEach((suffix, side) => {
  const run = SIDES.length === 1 ? "" : suffix ? " before" : " after";
  FILTERS[`group${suffix}`] = [(item, value) => item.rollouts[side].group === value, (value) => `${groups[value]}${run}`];
  FILTERS[`answer${suffix}`] = [(item, value) => outcome(item.rollouts[side].correct) === value, (value) => `${value} answer${run}`];
  FILTERS[`call${suffix}`] = [() => true, (value) => `calls${run}: ${value}`];
});
FILTERS.among = [() => true, (value) => value];

function matches(item, state) {
  const passes = ([name, [test]]) => !state.get(name) || test(item, state.get(name));
  return Object.entries(FILTERS).every(passes) && SIDES.every((_, side) => selectedCalls(item, side, state)?.length !== 0);
}

// The address, less what this page has no filter for, and a notice of each such part.
function addressed() {
  const state = new URLSearchParams(location.hash.match(/^#examples\?(.*)/)?.[1]);
  const known = ([name, value]) => {
    const options = form.elements.namedItem(name)?.options;
    return options ? [...options].some((option) => option.value === value) : Object.hasOwn(FILTERS, name) || ["item", "mark"].includes(name);
  };
  const unknown = [...state].filter((part) => !known(part));
  for (const [name] of unknown) state.delete(name);
  return { state, notices: unknown.map(([name, value]) => `This page has no filter “${name}=${value}”, so it is ignored.`) };
}

// The list. It is one stop for the Tab key, and the arrow keys move within it.

let shown = { state: null, found: [] };
const more = Object.assign(make("button", "", "More…"), { tabIndex: -1 });

function entry(item, index) {
  const sides = (describe) => item.rollouts.map(describe).filter(Boolean).join(" → ");
  const calls = SIDES.flatMap((_, side) => selectedCalls(item, side, shown.state)?.map((at) => `${item.rollouts[side].title} call ${at + 1}`.trim()) ?? []);
  // A selection by another arm's answers shows those, and says whose the rest are.
  const other = item.rollouts[0].arms.find(([name]) => shown.state.get("only")?.endsWith(`the ${armName(name)} arm`));
  const answered = sides((rollout) => outcome(rollout.correct));
  const facts = other
    ? [`${armName(other[0])} arm: ${clipped(other[1])}, ${outcome(other[2])}`, `tool arm: ${answered}`]
    : [sides((rollout) => groups[rollout.group]), answered, sides((rollout) => counted(rollout.calls.length, "call"))];
  const button = make(
    "button", item.rollouts.at(-1).group, make("span", "asked", item.question), make("span", "id", item.id),
    make("span", "note", facts.filter(Boolean).join(" · ")), calls.length > 0 && make("span", "marked", calls.join(", ")),
  );
  return Object.assign(button, { tabIndex: -1, onclick: () => pick(index) });
}

function extendTo(index) {
  more.remove();
  const have = list.children.length;
  list.append(...shown.found.slice(have, PAGE * Math.ceil((index + 1) / PAGE)).map((item, at) => entry(item, have + at)));
  if (list.children.length < shown.found.length) list.append(more);
}

// Mark a row as the selected one, or none with -1.
function setCurrent(index) {
  extendTo(Math.max(index, 0));
  list.querySelector("[aria-current]")?.removeAttribute("aria-current");
  list.querySelector("[tabindex='0']")?.setAttribute("tabindex", -1);
  const row = list.children[Math.max(index, 0)];
  row?.setAttribute("tabindex", 0);
  if (index < 0) return;
  row.setAttribute("aria-current", "true");
  list.scrollTop = Math.min(Math.max(list.scrollTop, row.offsetTop + row.offsetHeight - list.clientHeight), row.offsetTop);
}

// Back undoes a click, but not each press of an arrow key.
function pick(index, move = "pushState") {
  const { state, found } = shown;
  state.set("item", found[index].id);
  state.delete("mark");
  history[move]("seen", "", `#examples?${state}`);
  byId("notice").replaceChildren();
  setCurrent(index);
  list.children[index].focus({ preventScroll: true });
  showItem(found[index], state);
  const { top } = byId("item").getBoundingClientRect();
  if (top < 0 || top > 0.6 * innerHeight) list.parentElement.scrollIntoView();
}

function show() {
  const { state, notices } = addressed();
  for (const control of form.elements) control.value = state.get(control.name) ?? "";
  const pictured = (item) => Boolean(pictures[item.images[0]]);
  const found = items.filter((item) => matches(item, state)).sort((a, b) => pictured(b) - pictured(a));
  shown = { state, found };

  const active = Object.keys(FILTERS).filter((name) => state.get(name) && (mixed || name !== "reading" || !found.length));
  const words = active.map((name) => FILTERS[name][1](state.get(name)));
  const remover = (name, at) => Object.assign(make("button", "", `${words[at]} ×`), { ariaLabel: `Remove the filter: ${words[at]}`, onclick: () => (filterBy(name, ""), byId("status").focus({ preventScroll: true })) });
  byId("active").replaceChildren(...active.map(remover));
  if (state.get("call") === "saturated, after the first") notices.push("POER is a mean over rollouts of each one’s share of such calls, so it differs from their share of all calls.");
  const calls = found.flatMap((item) => SIDES.flatMap((_, side) => selectedCalls(item, side, state) ?? [])).length;
  byId("count").replaceChildren(`${calls ? `${counted(calls, "call")} in ` : ""}${found.length} of ${counted(items.length, "item")}${words.length ? `: ${words.join("; ")}` : ""}.`);
  byId("clear").hidden = !words.length && found.length === items.length;

  const id = state.get("item");
  const item = id ? items.find((each) => each.id === id) : found[0];
  const failure = failures.find(([failed]) => failed === id);
  if (id && !item) notices.push(failure ? `The item “${id}” failed, so there is nothing to show: ${failure[1]}` : `This page has no item “${id}”.`);
  if (item && !found.includes(item)) notices.push(`The item “${id}” is shown, although it does not match the filters.`);
  byId("notice").replaceChildren(...notices.map((notice) => `${notice} `));
  list.replaceChildren();
  list.scrollTop = 0;
  setCurrent(found.indexOf(item));
  showItem(item, state);
}

function filterBy(name, value) {
  const { state } = addressed();
  const typing = name === "search" && value && state.has("search"); // one step back undoes the whole text
  state.set(name, value);
  for (const each of ["item", "mark", !value && name]) state.delete(each);
  history[typing ? "replaceState" : "pushState"]("seen", "", `#examples?${state}`);
  origin = null;
  show();
}

// Moving about.

function arrive(focused, top = focused) {
  focused.focus({ preventScroll: true });
  top.scrollIntoView();
}

let origin = null; // the link that last led to the viewer, and the address that it was followed from

// On Back and Forward, the browser returns to where the reader was.
function follow(fresh) {
  show();
  history.replaceState("seen", "");
  if (location.hash === "#failed" && byId("failed")) byId("failed").parentElement.open = true;
  if (fresh && location.hash.startsWith("#examples")) arrive(byId("status"), byId("examples"));
  else if (origin?.hash === location.hash) origin.link.focus({ preventScroll: true });
}

const tagged = new Set(items.flatMap((item) => item.rollouts.flatMap((rollout) => rollout.calls.flatMap((call) => call.tags))));
for (const suffix of SIDES) {
  for (const [name, label] of Object.entries(groups)) form.elements[`group${suffix}`].append(new Option(label, name));
  for (const kind of kinds) form.elements[`call${suffix}`].append(Object.assign(new Option(kind, kind), { disabled: !tagged.has(kind) }));
}
for (const name of [...new Set(items.map((item) => item.category).filter(Boolean))].sort()) form.elements.category.append(new Option(name, name));
form.onsubmit = (event) => event.preventDefault();
form.oninput = ({ target }) => filterBy(target.name, target.value);
byId("kind").hidden = !mixed;
list.parentElement.classList.toggle("paired", SIDES.length > 1);
// It keeps the address, which may name a shared item.
document.querySelector(".skip").onclick = (event) => {
  event.preventDefault();
  event.stopPropagation();
  arrive(byId("status"), byId("examples"));
};
addEventListener("beforeprint", () => document.querySelectorAll("details:has(table)").forEach((each) => (each.open = true)));
more.onclick = () => pick(list.children.length - 1);
list.onkeydown = (event) => {
  const at = [...list.children].indexOf(event.target);
  const to = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: shown.found.length - 1 }[event.key];
  if (to === undefined) return;
  event.preventDefault();
  if (shown.found[to]) pick(to, "replaceState");
};
for (const link of document.querySelectorAll("a.save")) {
  link.onclick = () => {
    const figure = link.closest("figure");
    const svg = new XMLSerializer().serializeToString(figure.querySelector("svg"));
    Object.assign(link, { download: `${figure.id}.svg`, href: `data:image/svg+xml,${encodeURIComponent(svg)}` });
  };
}
document.addEventListener("click", ({ target }) => {
  const link = target.closest("a[href^='#examples']");
  // A link to the address that is already shown changes no hash, and must still lead there.
  if (link?.getAttribute("href") === location.hash) follow(true);
  else if (link) origin = { link, hash: location.hash };
});
addEventListener("hashchange", () => follow(history.state !== "seen"));
follow(true);
document.body.dataset.ready = "true";
