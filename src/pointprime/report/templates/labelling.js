"use strict";
const getElement = (id) => document.getElementById(id);
const content = JSON.parse(getElement("content").textContent);
const pointCount = content.points.length;
const KEYS = "1234567890qwertyuiopasdfghjklzxcvbnm";
const VIEWS = [
  { id: "plan", title: "From above: x to the right, y up", axes: [0, 1] },
  { id: "section-x", title: "Section along x", axes: [0, 2], depthAxis: 1 },
  { id: "section-y", title: "Section along y", axes: [1, 2], depthAxis: 0 },
];
let state = { index: 0, cells: {}, history: [], addedClasses: [] }; // `cells` is by point index
let zoom = 1;
let canStore = true;

function loadState() {
  try {
    state = { ...state, ...JSON.parse(localStorage.getItem(content.storageKey)) };
  } catch {
    canStore = false;
  }
}

function commitState() {
  try {
    localStorage.setItem(content.storageKey, JSON.stringify(state));
  } catch {
    canStore = false;
  }
  renderPage();
}

function listClasses() {
  return [...content.classes, ...state.addedClasses];
}

function assignCell(cell) {
  state.history.push({ index: state.index, cell: state.cells[state.index] });
  state.cells[state.index] = cell;
  moveBy(cell ? 1 : 0);
}

function undoAssignment() {
  const last = state.history.pop();
  if (!last) return;
  state.index = last.index;
  state.cells[last.index] = last.cell;
  commitState();
}

function moveBy(step) {
  state.index = Math.min(Math.max(state.index + step, 0), pointCount - 1);
  commitState();
}

function addClass(name) {
  const classes = listClasses();
  const cell = /[",;]/.test(name) ? `"${name.replaceAll('"', '""')}"` : name;
  if (classes.some((item) => item.name === name || item.cell === cell)) return;
  const key = [...KEYS].find((candidate) => classes.every((item) => item.key !== candidate)) ?? "";
  state.addedClasses.push({ name, key, cell, colour: `hsl(${classes.length * 67} 60% 50%)` });
  commitState();
}

function saveTable() {
  const lines = content.points.map((point, index) => point.line + (state.cells[index] ?? ""));
  const text = [content.header, ...content.earlierLines, ...lines, ""].join("\n");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  link.download = content.fileName;
  link.click();
}

function changeZoom(factor) {
  zoom = Math.min(Math.max(zoom * factor, 0.25), 16);
  drawViews();
}

function decodeOffsets(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const metresPerStep = content.radius / content.stepsPerRadius;
  return Float32Array.from(new Int16Array(bytes.buffer), (steps) => steps * metresPerStep);
}

function drawScaleBar(context, pixelsPerMetre, height) {
  const magnitude = 10 ** Math.floor(Math.log10(150 / pixelsPerMetre));
  const metres = magnitude * [5, 2, 1].find((factor) => factor * magnitude * pixelsPerMetre <= 151);
  context.fillRect(12, height - 14, metres * pixelsPerMetre, 2);
  context.fillText(`${Number(metres.toPrecision(1))} m`, 12, height - 20);
}

function drawView({ id, title, axes, depthAxis }, offsets, [lowest, highest]) {
  const canvas = getElement(id);
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  const isSection = depthAxis !== undefined;
  const pixelsPerMetre = (zoom * (isSection ? 1.5 : 1) * width) / 2 / content.radius;
  const size = isSection ? Math.min(2 + zoom, 6) : 1.6 * content.voxelSize * pixelsPerMetre;
  for (let start = 0; start < offsets.length; start += 3) {
    if (isSection && Math.abs(offsets[start + depthAxis]) > content.sectionRadius) continue;
    const share = Math.sqrt((offsets[start + 2] - lowest) / (highest - lowest || 1));
    context.fillStyle = `hsl(${235 - 200 * share} 70% ${(isSection ? 58 : 30) + (isSection ? 10 : 40) * share}%)`;
    const x = width / 2 + offsets[start + axes[0]] * pixelsPerMetre;
    const y = height / 2 - offsets[start + axes[1]] * pixelsPerMetre;
    context.fillRect(x - size / 2, y - size / 2, size, size);
  }
  context.fillStyle = context.strokeStyle = "white";
  context.lineWidth = 2;
  context.beginPath();
  context.arc(width / 2, height / 2, 11, 0, 2 * Math.PI);
  context.stroke();
  context.fillRect(width / 2 - 2.5, height / 2 - 2.5, 5, 5);
  context.font = "14px system-ui, sans-serif";
  context.fillText(isSection ? `${title}, ${Number((2 * content.sectionRadius).toPrecision(2))} m thick` : title, 12, 22);
  if (width) drawScaleBar(context, pixelsPerMetre, height);
}

function drawViews() {
  const point = content.points[state.index];
  const [plan, sections] = [point.plan, point.sections].map(decodeOffsets);
  const heightRange = [Math.min(plan[2], sections[2]), plan.at(-1)]; // both are sorted by height
  for (const view of VIEWS) drawView(view, view.id === "plan" ? plan : sections, heightRange);
}

function makeClassButton({ name, key, cell, colour }) {
  const button = document.createElement("button");
  const count = Object.values(state.cells).filter((value) => value === cell).length;
  for (const [tag, text] of [["kbd", key], ["span", name], ["small", count || ""]]) {
    button.appendChild(document.createElement(tag)).textContent = text;
  }
  button.style.setProperty("--colour", colour);
  button.setAttribute("aria-pressed", state.cells[state.index] === cell);
  button.onclick = () => assignCell(cell);
  return button;
}

function renderPage() {
  const { file, height } = content.points[state.index];
  const labelledCount = Object.values(state.cells).filter(Boolean).length;
  const earlierCount = content.earlierLines.length;
  getElement("title").textContent = `Point ${state.index + 1} of ${pointCount}`;
  getElement("details").textContent =
    height === null ? file : `${file}, about ${height.toFixed(2)} m above the ground`;
  getElement("classes").replaceChildren(...listClasses().map(makeClassButton));
  getElement("progress").value = labelledCount / pointCount;
  getElement("status").textContent =
    labelledCount === pointCount ? "All are labelled. Save the CSV." : `${labelledCount} labelled`;
  getElement("saving").textContent = [
    `Save it over ${content.fileName}, beside this page.`,
    earlierCount ? `It includes your ${earlierCount} earlier labels.` : "",
    canStore ? "Your work survives a reload." : "This browser stores nothing, so save before you close it.",
  ].join(" ");
  getElement("undo").disabled = !state.history.length;
  drawViews();
}

const ACTIONS = {
  ArrowLeft: () => moveBy(-1),
  ArrowRight: () => moveBy(1),
  Backspace: undoAssignment,
  Delete: () => assignCell(undefined),
  "+": () => changeZoom(1.5),
  "=": () => changeZoom(1.5),
  "-": () => changeZoom(1 / 1.5),
};

function findAction(event) {
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey) return { z: undoAssignment, s: saveTable }[key];
  const choice = listClasses().find((item) => item.key === key);
  if (!choice || event.altKey) return ACTIONS[event.key];
  return event.repeat ? undefined : () => assignCell(choice.cell); // a held key labels one point
}

addEventListener("keydown", (event) => {
  const action = event.target instanceof HTMLInputElement ? undefined : findAction(event);
  if (!action) return;
  event.preventDefault();
  action();
});
addEventListener("resize", drawViews);
addEventListener("storage", () => {
  loadState(); // another tab has the same page open
  renderPage();
});
document.querySelector("main").onwheel = (event) => {
  event.preventDefault();
  changeZoom(event.deltaY < 0 ? 1.25 : 0.8);
};
getElement("new-class").onsubmit = (event) => {
  event.preventDefault();
  const [input] = event.target.elements;
  addClass(input.value.trim());
  input.value = "";
  input.blur();
};
getElement("previous").onclick = ACTIONS.ArrowLeft;
getElement("next").onclick = ACTIONS.ArrowRight;
getElement("undo").onclick = undoAssignment;
getElement("save").onclick = saveTable;
loadState();
renderPage();
