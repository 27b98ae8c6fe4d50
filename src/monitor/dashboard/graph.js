// Draws sources, their tables and the stages in columns, from left to right.

import { element, fill, meter, withData } from "./elements.js";
import { inputsOf, isStage, lineageOf, sourceId, tableId } from "./lineage.js";
import { worstState } from "./states.js";
import { bytes, count, percent, rate, span, sum } from "./text.js";

const [WIDTH, HEIGHT, ACROSS, DOWN] = [216, 66, 72, 12];
// With more tables than this, those outside the chosen one's lineage share a box for each source, and one for stages.
const MOST_TABLES = 10;

function sourceNode(source) {
  const [left, unit] = source.backlog ?? [];
  const behind = left ? ` · ${unit === "bytes" ? bytes(left) : `${count(left)} ${unit}`} unread` : "";
  return {
    id: sourceId(source.name),
    title: source.name,
    kind: source.type,
    state: source.state,
    line: source.state === "running" ? rate(source.records) + behind : source.state,
    backpressure: source.backpressure.rate,
    table: source.tables[0]?.name,
    from: [],
  };
}

function tableNode(table, dataflow, inputs) {
  const [id, lag] = [tableId(table.name), table.lag_seconds == null ? "" : ` · lag ${span(table.lag_seconds)}`];
  const line = (table.state === "running" ? rate(table.rows_in) : table.state) + lag;
  const node = { id, title: table.name, table: table.name, state: table.state, kind: "", line, from: inputs.get(id) };
  return isStage(dataflow) ? { ...node, kind: "sql", backpressure: dataflow.backpressure.rate } : node;
}

function groupNode(id, noun, tables, from) {
  const state = worstState(tables);
  const worst = tables.filter((table) => table.state === state);
  const lag = `lag ${span(Math.max(...tables.map((table) => table.lag_seconds ?? 0)))}`;
  const flow = `${rate({ rate: sum(tables, (table) => table.rows_in.rate) })} · ${lag}`;
  const line = state === "running" ? flow : `${worst.length} ${state}`;
  return { id, title: `${tables.length} other ${noun}`, kind: "", state, line, table: worst[0].name, from };
}

// Each comes after its inputs.
function nodesOf(dataflows, inputs, lineage) {
  const isFolded = (table) => inputs.size > MOST_TABLES && !lineage.has(tableId(table.name));
  const foldedOf = (tables) => (tables.filter(isFolded).length > 1 ? tables.filter(isFolded) : []);
  const foldedStages = foldedOf(dataflows.filter(isStage).flatMap((stage) => stage.tables));
  const [nodes, groups, boxes] = [[], [], new Map()];
  const fold = (id, noun, tables, from) => {
    tables.forEach((table) => boxes.set(tableId(table.name), id));
    if (tables.length) groups.push(groupNode(id, noun, tables, from));
  };
  for (const dataflow of dataflows) {
    const folded = isStage(dataflow) ? foldedStages : foldedOf(dataflow.tables);
    if (!isStage(dataflow)) {
      nodes.push(sourceNode(dataflow));
      fold(`tables ${dataflow.name}`, "tables", folded, [sourceId(dataflow.name)]);
    }
    const shown = dataflow.tables.filter((table) => !folded.includes(table));
    nodes.push(...shown.map((table) => tableNode(table, dataflow, inputs)), ...groups.splice(0));
  }
  fold("stages", "stages", foldedStages, foldedStages.flatMap((table) => inputs.get(tableId(table.name))));
  const boxesOf = (node) => new Set(node.from.map((id) => boxes.get(id) ?? id).filter((id) => id !== node.id));
  return [...nodes, ...groups].map((node) => ({ ...node, from: [...boxesOf(node)] }));
}

// A node stands one column after its last input, as near to the height of its inputs as there is room. A line that
// passes a column gets a lane of its own there.
function place(nodes) {
  const [byId, bottoms] = [new Map(nodes.map((node) => [node.id, node])), []];
  const reserve = (column, level, height) => {
    const y = Math.max(level, bottoms[column] ?? 0);
    bottoms[column] = y + height + DOWN;
    return y;
  };
  const put = (node) => {
    if (node.inputs) return node;
    node.inputs = [];
    node.inputs = node.from.filter((id) => byId.has(id)).map((id) => put(byId.get(id))).filter((one) => one.lanes);
    node.column = Math.max(-1, ...node.inputs.map((input) => input.column)) + 1;
    for (const { column, lanes } of node.inputs) {
      while (column + lanes.length < node.column) lanes.push(reserve(column + lanes.length, lanes.at(-1), 0));
    }
    const level = node.inputs.length ? sum(node.inputs, (input) => input.y) / node.inputs.length : (bottoms[1] ?? 0);
    node.x = node.column * (WIDTH + ACROSS);
    node.y = reserve(node.column, level, HEIGHT);
    node.lanes = [node.y + HEIGHT / 2];
    return node;
  };
  nodes.forEach(put);
  return [bottoms.length * (WIDTH + ACROSS) - ACROSS, Math.max(DOWN, ...bottoms) - DOWN / 2];
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
  made.append(...children);
  return made;
}

function edge(from, to, lineage) {
  const heights = [...from.lanes.slice(0, to.column - from.column), to.lanes[0]];
  const gap = (y, at) => {
    const x = from.x + WIDTH + at * (WIDTH + ACROSS);
    return `H${x} C${x + ACROSS / 2} ${heights[at]} ${x + ACROSS / 4} ${y} ${x + ACROSS - 8} ${y}`;
  };
  return shape("path", {
    class: lineage.has(from.id) && lineage.has(to.id) ? "edge related" : "edge",
    d: `M${from.x + WIDTH} ${heights[0]} ${heights.slice(1).map(gap).join(" ")} H${to.x}`,
    "marker-end": "url(#arrow)",
  });
}

function arrow() {
  const size = { markerWidth: 8, markerHeight: 8, markerUnits: "userSpaceOnUse", refX: 8, refY: 4 };
  return shape("marker", { id: "arrow", ...size }, shape("polygon", { points: "0,0 8,4 0,8" }));
}

function box(node, selected) {
  const made = element(
    "button",
    `node ${node.state}${node.id === tableId(selected) ? " selected" : ""}`,
    element("span", "head", element("b", "", node.title), element("span", "faint", node.kind)),
    element("span", "", node.line),
  );
  if (node.backpressure != null) {
    made.append(element("span", "pressure faint", `backpressure ${percent(node.backpressure)}`, meter(node.backpressure)));
  }
  Object.assign(made.style, { left: `${node.x}px`, top: `${node.y}px`, width: `${WIDTH}px`, height: `${HEIGHT}px` });
  made.title = node.title;
  return withData(made, node.table == null ? { key: node.id } : { key: node.id, table: node.table });
}

export function drawGraph(parent, dataflows, selected) {
  const inputs = inputsOf(dataflows);
  const lineage = lineageOf(inputs, tableId(selected));
  const nodes = nodesOf(dataflows, inputs, lineage);
  const [width, height] = place(nodes).map((size) => Math.max(0, size));
  const edges = nodes.flatMap((node) => node.inputs.map((input) => edge(input, node, lineage)));
  const lines = shape("svg", { width, height, "aria-hidden": true }, arrow(), ...edges);
  fill(parent, [lines, ...nodes.map((node) => box(node, selected))]);
}

// Brings the chosen table into the middle of the graph's frame. The page stays where it is.
export function revealSelected(parent) {
  const [frame, node] = [parent.parentElement, parent.querySelector(".selected")];
  if (!node) return;
  frame.scrollLeft = node.offsetLeft - (frame.clientWidth - WIDTH) / 2;
  frame.scrollTop = node.offsetTop - (frame.clientHeight - HEIGHT) / 2;
}
