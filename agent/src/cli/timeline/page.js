// @ts-check
"use strict";

/**
 * @typedef {{id: string, name: string, uid: number, state: string, start_us: number, end_us: number, open: boolean,
 *   cpus: string, devices: string[], volumes: string[], others: string[], detail: string}} Span
 * @typedef {{node: string, version: string, from_us: number, now_us: number, users: Record<string, string>,
 *   spans: Span[], marks: {time_us: number, text: string}[]}} Timeline
 * @typedef {{spans: Span[], rows: number[], tops: number[], box: HTMLElement, track: HTMLElement}} Lane
 *   `rows` has each span's row among the holders or among the waiters, and `tops` where that row is drawn.
 * @typedef {{span: Span, top: number, left: number, right: number, covers: number}} Bar
 *   `covers` counts the spans that it hides at this zoom.
 */

/** @type {Record<string, string>} */
const STATES = {
  waiting: "Asks for the resource, and does not have it yet",
  reserved: "Has the resource, and is about to start",
  running: "Runs on the resource",
  draining: "Ended or deleted, but the kernel does not yet confirm that it is gone",
  stuck: "Has been draining for too long",
  resetting: "The device is being reset, before or after the job",
  abandoned: "An operator gave up on it, without the kernel's confirmation",
};
/** Where several spans fall on one pixel, the one latest in this list is drawn, or else the longest. */
const ALARMS = ["abandoned", "stuck"];
const HOLDERS = { pitch: 22, cap: 5 }, WAITERS = { pitch: 9, cap: 4 };
const SLIVER_PX = 3, TICK_PX = 110;
const MS = 1e3, SECOND = 1e6, MINUTE = 60 * SECOND, HOUR = 60 * MINUTE, DAY = 24 * HOUR;
const TICK_STEPS = [
  ...[1, 2, 5, 10, 20, 50, 100, 200, 500].map((n) => n * MS),
  ...[SECOND, MINUTE].flatMap((unit) => [1, 2, 5, 10, 15, 30].map((n) => n * unit)),
  ...[1, 2, 3, 6, 12, 24, 48].map((n) => n * HOUR),
];

const $ = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @type {Timeline} */
const data = JSON.parse($("data").textContent ?? "");
const spans = data.spans.sort((a, b) => a.start_us - b.start_us || a.end_us - b.end_us);
const marks = data.marks.sort((a, b) => a.time_us - b.time_us);
const filter = /** @type {HTMLInputElement} */ ($("filter"));

/** @type {Map<Element, Lane>} By track, in the order shown. */
const lanes = new Map();
/** @type {Set<Lane>} Only lanes in sight have bars, which keeps a large node fast. */
const inSight = new Set();
/** @type {WeakMap<Element, Bar>} */
const bars = new WeakMap();
let view = { from: data.from_us, to: data.now_us };
let matches = new Set(spans);
/** @type {{lane: Lane, span: Span} | null} The span whose details are shown. */
let current = null;
let pinned = false, frame = 0;

// Words

/** Spells out what is invisible or would reorder the text around it. @param {string} text */
const plain = (text) => text.replace(/[\p{Cc}\p{Bidi_Control}]/gu, (char) => `\\u{${char.charCodeAt(0).toString(16)}}`);
const pad = (/** @type {number} */ n, digits = 2) => String(n).padStart(digits, "0");
const counted = (/** @type {number} */ n, /** @type {string} */ noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const user = (/** @type {Span} */ span) => (data.users[span.uid] ? `${data.users[span.uid]} (${span.uid})` : `uid ${span.uid}`);
const cpuName = (/** @type {string} */ list) => `${/[-,]/.test(list) ? "CPUs" : "CPU"} ${list}`;

/** @param {number} us */
function date(us) {
  const at = new Date(us / MS);
  return `${at.getFullYear()}-${pad(at.getMonth() + 1)}-${pad(at.getDate())}`;
}

/** The local time, with as many places as `step` needs. @param {number} us */
function clock(us, step = MS) {
  const at = new Date(us / MS);
  const seconds = step < MINUTE ? `:${pad(at.getSeconds())}` : "";
  return `${pad(at.getHours())}:${pad(at.getMinutes())}${seconds}${step < SECOND ? `.${pad(at.getMilliseconds(), 3)}` : ""}`;
}

const stamp = (/** @type {number} */ us, step = MS) => `${date(us)} ${clock(us, step)}`;
const zoneFormat = new Intl.DateTimeFormat("en", { timeZoneName: "short" });
const zone = (/** @type {number} */ us) => zoneFormat.formatToParts(us / MS).find((part) => part.type === "timeZoneName")?.value;

/** @param {number} us */
function duration(us) {
  if (us < SECOND) return `${+(us / MS).toPrecision(3)} ms`;
  if (us < MINUTE) return `${+(us / SECOND).toPrecision(3)} s`;
  /** @type {[number, string, number, string]} */
  const [big, bigName, small, smallName] = us < HOUR ? [MINUTE, "min", SECOND, "s"] : us < DAY ? [HOUR, "h", MINUTE, "min"] : [DAY, "d", HOUR, "h"];
  return `${Math.floor(us / big)} ${bigName} ${Math.floor((us % big) / small)} ${smallName}`;
}

/** Users' text reaches the page only as `textContent`. @param {string} tag */
function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

// Lanes

/** @template K @param {(span: Span) => K[]} keysOf @returns {Map<K, Span[]>} */
function spansBy(keysOf, among = spans) {
  const groups = new Map();
  for (const span of among) {
    for (const key of keysOf(span)) groups.get(key)?.push(span) ?? groups.set(key, [span]);
  }
  return groups;
}

/** @param {string} list Such as `2-3,8`. */
function cpusIn(list) {
  const cpus = [];
  for (const [first, last = first] of list ? list.split(",").map((part) => part.split("-").map(Number)) : []) {
    for (let cpu = first; cpu <= last; cpu++) cpus.push(cpu);
  }
  return cpus;
}

/** Neighbouring CPUs with the same history share a lane. @returns {[string, Span[]][]} */
function cpuLanes() {
  /** @type {{first: number, last: number, own: Span[]}[]} */
  const runs = [];
  for (const [cpu, own] of [...spansBy((span) => cpusIn(span.cpus))].sort(([a], [b]) => a - b)) {
    const run = runs.at(-1);
    if (run?.last === cpu - 1 && run.own.length === own.length && run.own.every((span, i) => span === own[i])) run.last = cpu;
    else runs.push({ first: cpu, last: cpu, own });
  }
  return runs.map(({ first, last, own }) => [cpuName(first === last ? `${first}` : `${first}-${last}`), own]);
}

/** @param {"devices" | "volumes" | "others"} kind */
const namedLanes = (kind) => [...spansBy((span) => span[kind])].sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }));
const waits = (/** @type {Span} */ span) => span.state === "waiting";

/** Gives each span a free row: its job's last one if possible, so that a life reads as one line. @param {Span[]} own */
function pack(own) {
  /** @type {number[][]} */
  const [holders, waiters] = [[], []];
  const lastRow = new Map();
  return own.map((span) => {
    const ends = waits(span) ? waiters : holders;
    let row = waits(span) ? undefined : lastRow.get(span.id);
    if (!(ends[row] <= span.start_us)) row = ends.findIndex((end) => end <= span.start_us);
    if (row < 0) row = ends.length;
    if (!waits(span)) lastRow.set(span.id, row);
    ends[row] = span.end_us;
    return row;
  });
}

/** Sets the lane's height, and says if it has rows beyond the caps. Folded, those share the last row.
 * @param {Lane} lane @param {boolean} folded */
function layOut(lane, folded) {
  const needed = [0, 0];
  lane.spans.forEach((span, i) => (needed[+waits(span)] = Math.max(needed[+waits(span)], lane.rows[i] + 1)));
  const [holders, waiters] = [HOLDERS, WAITERS].map(({ cap }, i) => (folded ? Math.min(needed[i], cap) : needed[i]));
  const split = 4 + holders * HOLDERS.pitch;
  lane.tops = lane.rows.map((row, i) =>
    waits(lane.spans[i]) ? split + Math.min(row, waiters - 1) * WAITERS.pitch : 4 + Math.min(row, holders - 1) * HOLDERS.pitch);
  lane.track.style.height = `${split + waiters * WAITERS.pitch + 2}px`;
  return needed[0] > HOLDERS.cap || needed[1] > WAITERS.cap;
}

/** @param {Lane} lane */
function foldButton(lane) {
  const button = element("button", "", "Show all rows");
  button.ariaExpanded = "false";
  button.onclick = () => {
    const fold = button.ariaExpanded === "true";
    Object.assign(button, { ariaExpanded: `${!fold}`, textContent: fold ? "Show all rows" : "Show fewer" });
    layOut(lane, fold);
    redraw();
  };
  return button;
}

/** @param {[string, Span[]]} named */
function makeLane([name, own]) {
  const [box, label, track] = ["lane", "name", "track"].map((className) => element("div", className));
  const lane = { spans: own, rows: pack(own), tops: [], box, track };
  Object.assign(track, { tabIndex: -1, role: "application", ariaLabel: `${plain(name)}, ${counted(own.length, "span")}` });
  // It is the end of a long path that tells it from the next.
  const short = name.length > 44 ? `${name.slice(0, 12)}…${name.slice(-30)}` : name;
  label.append(Object.assign(element("h2", "", plain(short)), { title: plain(name) }));
  if (layOut(lane, true)) label.append(foldButton(lane));
  box.append(label, track);
  lanes.set(track, lane);
  return box;
}

// Drawing

const clamp = (/** @type {number} */ n, /** @type {number} */ low, /** @type {number} */ high) => Math.max(low, Math.min(n, high));
const xOf = (/** @type {number} */ us, /** @type {number} */ width) => ((us - view.from) / (view.to - view.from)) * width;
const rank = (/** @type {Span} */ span) => ALARMS.indexOf(span.state) + (matches.has(span) ? 10 : 0) + (span === current?.span ? 20 : 0);
const outranks = (/** @type {Span} */ a, /** @type {Span} */ b) => (rank(a) - rank(b) || total([a]) - total([b])) > 0;

/** Every job is reserved and drains for a moment. Drawn as slivers, those would hide that it ran. @param {Span} span @param {number} width */
function isNegligible(span, width) {
  if (!["reserved", "draining"].includes(span.state) || span.open || span === current?.span) return false;
  if (xOf(span.end_us, width) - xOf(span.start_us, width) >= 1) return false;
  return total([span]) < total((lives.get(span.id) ?? []).filter((own) => own.state === "running"));
}

/** The bars in view, less those that would only paint over another. @param {Lane} lane @param {number} width */
function barsOf(lane, width) {
  /** @type {Bar[]} */
  const found = [];
  /** @type {Map<number, Bar>} */
  const lastInRow = new Map();
  lane.spans.forEach((span, i) => {
    if (span.end_us < view.from || span.start_us > view.to || isNegligible(span, width)) return;
    const left = clamp(xOf(span.start_us, width), 0, width - SLIVER_PX);
    const bar = { span, top: lane.tops[i], left, right: clamp(xOf(span.end_us, width), left + SLIVER_PX, width), covers: 0 };
    const last = lastInRow.get(bar.top);
    if (last && bar.right < last.right + SLIVER_PX - 1) {
      if (!outranks(span, last.span)) return void last.covers++;
      if (isSliver(last)) return void Object.assign(last, { span, covers: last.covers + 1 });
    }
    found.push(bar);
    if (!last || bar.right > last.right) lastInRow.set(bar.top, bar);
  });
  return found;
}

const isSliver = (/** @type {Bar} */ bar) => bar.right - bar.left < SLIVER_PX + 0.01;

/** Elements are reused, which is faster and keeps the one under the pointer alive. @param {Lane} lane @param {number} width */
function drawLane(lane, width) {
  const visible = barsOf(lane, width), nodes = /** @type {HTMLElement[]} */ ([...lane.track.children]);
  nodes.splice(visible.length).forEach((node) => node.remove());
  visible.forEach((bar, i) => {
    const node = nodes[i] ?? lane.track.appendChild(element("div")), { span, top, left, right } = bar;
    const label = right - left > 36 && !waits(span) ? plain(span.name) : "";
    if (node.textContent !== label) node.textContent = label;
    if (node.dataset.state !== span.state) node.dataset.state = span.state;
    Object.assign(node.style, { top: `${top}px`, left: `${left}px`, width: `${right - left}px` });
    bars.set(node, bar);
  });
  classify(lane);
}

/** @param {Lane} lane */
function classify(lane) {
  for (const node of lane.track.children) {
    const bar = /** @type {Bar} */ (bars.get(node)), { span } = bar;
    const classes = ["bar", isSliver(bar) && "sliver", span.open && view.to >= span.end_us && "open", !matches.has(span) && "dim",
      span.id === current?.span.id && "kin", span === current?.span && "current"].filter(Boolean).join(" ");
    if (node.className !== classes) node.className = classes;
  }
}

/** @param {string} className @param {number} x */
function placed(className, x, text = "") {
  const node = element("div", className, text);
  node.style.left = `${x}px`;
  return node;
}

/** Ticks fall on round local times, also across a change of the clocks. @param {number} width */
function drawTicks(width) {
  const least = ((view.to - view.from) * TICK_PX) / width;
  const step = TICK_STEPS.find((size) => size >= least) ?? Math.ceil(least / DAY) * DAY;
  const offset = (/** @type {number} */ us) => new Date((step > HOUR ? us : view.from) / MS).getTimezoneOffset() * MINUTE;
  for (let local = Math.ceil((view.from - offset(view.from)) / step) * step; ; local += step) {
    const us = local + offset(local + offset(local)), x = xOf(us, width);
    if (us > view.to) return;
    const label = step >= DAY || local % DAY === 0 ? date(us) : clock(us, step);
    $("axis").append(placed("tick", x, x + label.length * 8 < width ? label : ""));
    $("rules").append(placed("rule", x));
  }
}

/** A label takes the room up to the next mark, or else what the last one left. @param {number} width */
function drawMarks(width) {
  const shown = marks.filter((mark) => mark.time_us >= view.from && mark.time_us <= view.to);
  let taken = 0;
  shown.forEach(({ time_us, text }, i) => {
    const x = Math.min(xOf(time_us, width), width - 2), after = xOf(shown[i + 1]?.time_us ?? view.to, width) - x;
    const needed = text.length * 7 + 12, before = after < needed && x - taken > after;
    const label = placed(before ? "mark before" : "mark", x, plain(text)), room = before ? x - taken : after;
    Object.assign(label.style, { maxWidth: `${room}px`, textIndent: room < 30 ? "30px" : "" });
    label.title = `${stamp(time_us)}: ${plain(text)}`;
    taken = before ? x : x + needed;
    $("axis").append(label);
    $("rules").append(placed("rule marked", x));
  });
}

function draw() {
  const width = Math.max($("axis").clientWidth, SLIVER_PX);
  $("zone").textContent = `${date(view.from)} ${zone(view.from)}`;
  [$("axis"), $("rules")].forEach((layer) => layer.replaceChildren());
  drawTicks(width);
  drawMarks(width);
  inSight.forEach((lane) => drawLane(lane, width));
}

function redraw() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(draw);
}

// Details

const lives = spansBy((span) => [span.id]);
/** A state comes in several spans if what is held, or the reason, changes during it. */
const byState = (/** @type {Span[]} */ own) => spansBy((span) => [span.state], own);
const total = (/** @type {Span[]} */ own) => own.reduce((sum, span) => sum + (span.end_us - span.start_us), 0);
const listed = (/** @type {string[]} */ items, most = 6) => (items.length > most ? [...items.slice(0, most), `and ${items.length - most} more`] : items);

/** Who had this lane while a span waited in it. @param {Lane} lane @param {Span} wait */
function holdersDuring(lane, wait) {
  const meanwhile = (/** @type {Span} */ other) => !waits(other) && other.start_us < wait.end_us && other.end_us > wait.start_us;
  const jobs = spansBy((other) => [other.id], lane.spans.filter(meanwhile));
  return listed([...jobs.values()].map((own) => `${own[0].name}: ${[...byState(own).keys()].join(", ")}`));
}

/** @param {Lane} lane @param {Span} span @param {number} covers */
function facts(lane, span, covers) {
  const life = [...byState(lives.get(span.id) ?? [])].map(([state, own]) => `${state} ${duration(total(own))}`.replaceAll(" ", "\u00a0"));
  return Object.entries({
    "State": [span.state],
    "Id": [span.id],
    "User": [user(span)],
    "Start": [`${stamp(span.start_us)} ${zone(span.start_us)}`],
    "End": [span.open ? "not yet" : `${stamp(span.end_us)} ${zone(span.end_us)}`],
    "Duration": [duration(span.end_us - span.start_us) + (span.open ? " so far" : "")],
    "Resources": listed([span.cpus && cpuName(span.cpus), ...span.devices, ...span.volumes, ...span.others].filter(Boolean), 12),
    "Detail": [span.detail],
    "Held by": waits(span) ? holdersDuring(lane, span) : [],
    "Whole job": life.length > 1 ? [life.join(", ")] : [],
    "Also here": covers ? [`${counted(covers, "more span")}: zoom in, or use the arrow keys`] : [],
  }).filter(([, lines]) => lines.some(Boolean));
}

/** Shows a bar's details beside it, at `x` if the pointer is there. @param {Element} node @param {number} [x] */
function show(node, x) {
  const lane = lanes.get(node.parentElement ?? node), bar = bars.get(node), box = $("details");
  if (!lane || !bar) return;
  const at = node.getBoundingClientRect();
  if (current?.span !== bar.span || current.lane !== lane || box.hidden) {
    current = { lane, span: bar.span };
    const list = element("dl");
    for (const [term, lines] of facts(lane, bar.span, bar.covers)) list.append(element("dt", "", term), element("dd", "", lines.map(plain).join("\n")));
    box.replaceChildren(element("h2", "", plain(bar.span.name)), list);
    inSight.forEach(classify);
  }
  Object.assign(box, { hidden: false, className: pinned ? "pinned" : "" });
  const top = at.bottom + box.offsetHeight + 20 < innerHeight ? at.bottom + 12 : at.top - box.offsetHeight - 12;
  Object.assign(box.style, { top: `${Math.max(top, 8)}px`, left: `${clamp((x ?? at.left) + 12, 8, innerWidth - box.offsetWidth - 8)}px` });
}

function hide() {
  if (!current) return;
  [current, pinned, $("details").hidden] = [null, false, true];
  inSight.forEach(classify);
}

// Moving about

/** @param {number} from @param {number} to */
function setView(from, to) {
  // Whole microseconds add up exactly, so that the view can end at `now_us`.
  const length = clamp(Math.round(to - from), 5 * MS, data.now_us - data.from_us);
  from = clamp(Math.round((from + to - length) / 2), data.from_us, data.now_us - length);
  view = { from, to: from + length };
  hide();
  redraw();
}

/** @param {number} factor @param {number} about The share of the view's width at which time stands still. */
function zoom(factor, about = 0.5) {
  const length = view.to - view.from, change = Math.max(length * factor, 5 * MS) - length;
  setView(view.from - change * about, view.to + change * (1 - about));
}

/** @param {number} share Of the view's width. */
function pan(share) {
  const by = (view.to - view.from) * share;
  setView(view.from + by, view.to + by);
}

/** @param {Iterable<{start_us: number, end_us: number}>} some */
function fit(some) {
  let [from, to] = [Infinity, -Infinity];
  for (const range of some) [from, to] = [Math.min(from, Math.max(range.start_us, data.from_us)), Math.max(to, range.end_us)];
  const margin = (to - from) / 30;
  if (from <= to) setView(Math.max(from - margin, data.from_us), Math.min(to + margin, data.now_us));
}

/** Leaves out the time before anything happened, which may be nearly all of the range. */
const reset = () => fit([{ start_us: spans[0]?.start_us ?? data.from_us, end_us: data.now_us }]);
const shownLanes = () => [...lanes.values()].filter((lane) => !lane.box.hidden && lane.box.closest("[open]"));

/** Brings a span into view, and shows its details. @param {Lane} lane @param {Span | undefined} span */
function select(lane, span) {
  if (!span) return;
  const half = (view.to - view.from) / 2;
  if (span.end_us < view.from || span.start_us > view.to) setView(span.start_us - half, span.start_us + half);
  hide();
  current = { lane, span };
  inSight.add(lane);
  draw();
  const node = [...lane.track.children].find((child) => bars.get(child)?.span === span);
  node?.scrollIntoView({ block: "nearest" });
  if (node) show(node);
}

/** The lanes are one stop for Tab, and the arrow keys move among them. @param {Lane | undefined} lane */
function setTabStop(lane) {
  lanes.forEach((other) => (other.track.tabIndex = other === lane ? 0 : -1));
}

/** Selects the same span in another lane if it is there, or else the nearest in time. @param {Lane} lane */
function enter(lane) {
  const own = lane.spans.filter((span) => matches.has(span)), time = Math.max(current?.span.start_us ?? 0, view.from);
  setTabStop(lane);
  select(lane, own.find((span) => span === current?.span) ?? own.find((span) => span.end_us > time) ?? own.at(-1));
}

/** @param {Lane} lane @param {number} by */
function stepSpan(lane, by) {
  if (current?.lane !== lane) return enter(lane);
  const { span } = current, own = lane.spans.filter((other) => other === span || matches.has(other));
  select(lane, own[own.indexOf(span) + by]);
}

/** @param {Lane} lane @param {number} by */
function stepLane(lane, by) {
  const shown = shownLanes();
  shown[shown.indexOf(lane) + by]?.track.focus({ preventScroll: true });
}

function zoomToCurrent() {
  if (!current) return;
  const { lane, span } = current;
  fit([span]);
  select(lane, span);
}

/** Other jobs stay, dimmed, in the lanes of those that match: they are why those waited. */
function applyFilter() {
  const text = filter.value.trim().toLowerCase();
  matches = new Set(spans.filter((span) => [span.name, span.id, user(span)].some((field) => field.toLowerCase().includes(text))));
  lanes.forEach((lane) => (lane.box.hidden = !lane.spans.some((span) => matches.has(span))));
  for (const group of $("lanes").querySelectorAll("details")) group.hidden = !group.querySelector(".lane:not([hidden])");
  $("lanes").classList.toggle("filtered", text !== "");
  $("count").textContent = (text ? `${new Set([...matches].map((span) => span.id)).size.toLocaleString("en")} of ` : "") + counted(lives.size, "job");
  $("empty").textContent = spans.length ? "No job has that in its name, id or user." : "No job held or waited for anything in this time.";
  $("empty").hidden = matches.size > 0;
  setTabStop(shownLanes()[0]);
  hide();
  redraw();
}

// Input

/** @param {KeyboardEvent} event */
function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target === filter) return void (event.key === "Enter" && fit(matches));
  const lane = lanes.get(/** @type {Element} */ (event.target));
  /** @type {Record<string, () => void>} */
  const actions = {
    "+": () => zoom(0.5), "=": () => zoom(0.5), "-": () => zoom(2), "0": reset, "/": () => filter.focus(), Escape: hide,
    ArrowLeft: () => (lane && !event.shiftKey ? stepSpan(lane, -1) : pan(-0.25)),
    ArrowRight: () => (lane && !event.shiftKey ? stepSpan(lane, 1) : pan(0.25)),
    ...(lane && { ArrowUp: () => stepLane(lane, -1), ArrowDown: () => stepLane(lane, 1), Enter: zoomToCurrent }),
  };
  if (!actions[event.key]) return;
  event.preventDefault();
  actions[event.key]();
}

/** A plain wheel is left to scroll the lanes. Browsers report a pinch as Ctrl and the wheel. @param {WheelEvent} event */
function onWheel(event) {
  const axis = $("axis").getBoundingClientRect(), unit = event.deltaMode ? 30 : 1;
  if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(((event.deltaX || event.deltaY) * unit) / axis.width);
  else if (event.ctrlKey || event.metaKey || event.clientY < axis.bottom) {
    zoom(2 ** clamp((event.deltaY * unit) / 100, -0.7, 0.7), clamp((event.clientX - axis.left) / axis.width, 0, 1));
  } else return;
  event.preventDefault();
}

function watchPointer() {
  const scroller = $("scroller"), under = (/** @type {Event} */ event) => /** @type {Element} */ (event.target);
  /** @type {{x: number, moved: boolean} | null} */
  let press = null;
  scroller.onpointerdown = (event) => {
    press = event.button === 0 && under(event).closest(".track, #axis") ? { x: event.clientX, moved: false } : null;
  };
  scroller.onpointermove = (event) => {
    if (press && event.buttons && (press.moved || Math.abs(event.clientX - press.x) > 4)) {
      scroller.setPointerCapture(event.pointerId);
      pan((press.x - event.clientX) / $("axis").clientWidth);
      press = { x: event.clientX, moved: true };
    } else if (!pinned) bars.has(under(event)) ? show(under(event), event.clientX) : hide();
  };
  scroller.onpointerup = (event) => {
    pinned = press?.moved === false && bars.has(under(event));
    pinned ? show(under(event), event.clientX) : hide();
    press = null;
  };
  scroller.onpointerleave = () => pinned || hide();
  scroller.ondblclick = zoomToCurrent;
  // The details would be left behind, unless it is the keyboard that scrolls to their span.
  scroller.onscroll = () => current?.lane.track.matches(":focus-visible") || hide();
  scroller.addEventListener("wheel", onWheel, { passive: false });
}

function watchLanes() {
  const observer = new IntersectionObserver((entries) => {
    const width = $("axis").clientWidth;
    for (const { target, isIntersecting } of entries) {
      const lane = /** @type {Lane} */ (lanes.get(target));
      isIntersecting ? inSight.add(lane) : inSight.delete(lane);
      isIntersecting ? drawLane(lane, width) : target.replaceChildren();
    }
  }, { root: $("scroller"), rootMargin: "100px" });
  lanes.forEach((lane) => {
    observer.observe(lane.track);
    lane.track.onfocus = () => lane.track.matches(":focus-visible") && enter(lane);
  });
  $("lanes").addEventListener("focusout", (event) => pinned || lanes.has(/** @type {Element} */ (event.relatedTarget)) || hide());
}

function start() {
  document.title = $("title").textContent = `Who held what on ${plain(data.node)}`;
  $("range").textContent = `${stamp(data.from_us, SECOND)} to ${stamp(data.now_us, SECOND)}, ${Intl.DateTimeFormat().resolvedOptions().timeZone} time`;
  $("version").textContent = `holdover ${data.version}`;
  for (const [state, title] of Object.entries(STATES)) {
    const item = Object.assign(element("li"), { title }), swatch = element("span", "swatch");
    swatch.dataset.state = state;
    item.append(swatch, state);
    $("legend").append(item);
  }
  const groups = { CPUs: cpuLanes(), Devices: namedLanes("devices"), Volumes: namedLanes("volumes"), Other: namedLanes("others") };
  for (const [title, named] of Object.entries(groups)) {
    const group = Object.assign(element("details"), { open: true, ontoggle: () => setTabStop(shownLanes()[0]) });
    $("lanes").appendChild(group).append(element("summary", "", title), ...named.map(makeLane));
  }
  const buttons = { earlier: () => pan(-0.25), later: () => pan(0.25), "zoom-in": () => zoom(0.5), "zoom-out": () => zoom(2), reset };
  for (const [id, action] of Object.entries(buttons)) $(id).onclick = action;
  filter.oninput = applyFilter;
  document.onkeydown = onKey;
  new ResizeObserver(redraw).observe($("axis"));
  watchPointer();
  watchLanes();
  applyFilter();
  reset();
}

start();
