// Nests a graph's operators by module and places them. Nothing here touches the page.

const BOX = { width: 204, height: 40 };
const GAP = { across: 14, down: 20, lane: 7, padding: 12, header: 28 };
const DEEPEST_MODULE = 24;
const MOST_CHILDREN = 120;

// An item covers the operators from `first` to `last`. A module gets one item for each unbroken
// run of its operators, so edges between items always point forward, even for a module that is
// called twice.
function nestByModule(nodes) {
  const paths = nodes.map((node) => (node.module ? node.module.split(".", DEEPEST_MODULE) : []));

  // A bare index says little, so it keeps its container's name.
  const nameFrom = (path, depth) => path.slice(/^\d+$/.test(path[depth]) && depth ? depth - 1 : depth);

  // `top` is the level of module names at which the item starts, and `depth` that of its children.
  function nest(first, last, top, depth) {
    const label = (end) => nameFrom(paths[first].slice(0, end), top).join(".");
    const path = (end) => paths[first].slice(0, end).join(".");
    // An operator stands for its module only if it is all of that module.
    if (first === last) return { first, last, node: nodes[first], label: label(), path: paths[first].length > top && path() };
    const runs = [];
    for (let index = first; index <= last; index++) {
      const name = paths[index][depth];
      if (name !== undefined && name === runs.at(-1)?.name) runs.at(-1).last = index;
      else runs.push({ name, first: index, last: index });
    }
    if (runs.length === 1) return nest(first, last, top, depth + 1);
    const children = runs.map((run) => nest(run.first, run.last, depth, depth + 1));
    return { label: label(depth), path: path(depth), first, last, children: inChunks(children) };
  }

  const root = nodes.length ? nest(0, nodes.length - 1, 0, 0) : { children: [] };
  return { ...(root.children ? root : { first: 0, last: 0, children: [root] }), open: true };
}

// A long list of siblings, as in a program without modules, is folded into ranges.
function inChunks(items) {
  if (items.length <= MOST_CHILDREN) return items;
  const chunks = [];
  for (let start = 0; start < items.length; start += MOST_CHILDREN / 2) {
    const children = items.slice(start, start + MOST_CHILDREN / 2);
    const [first, last] = [children[0].first, children.at(-1).last];
    chunks.push({ label: `#${first + 1} to #${last + 1}`, first, last, children });
  }
  return inChunks(chunks);
}

// For each child, the children that it reads. -1 stands for anything outside the item.
function sourcesOfChildren(item, inputs) {
  const owner = item.children.flatMap((child, at) => Array(child.last - child.first + 1).fill(at));
  return item.children.map((child, at) => {
    const read = inputs.slice(child.first, child.last + 1).flat();
    return [...new Set(read.map((index) => owner[index - item.first] ?? -1))].filter((s) => s < at);
  });
}

// Sets the size of `item` and, if it is open, its children's places and the path of its edges.
function place(item, inputs) {
  if (!item.open) return Object.assign(item, BOX);
  const { children } = item;
  const sources = (item.sources ??= sourcesOfChildren(item, inputs));
  const rows = [];
  children.forEach((child, at) => {
    place(child, inputs);
    child.row = Math.max(-1, ...sources[at].map((source) => children[source]?.row ?? -1)) + 1;
    (rows[child.row] ??= []).push(child);
  });

  const rowWidth = (row) => row.reduce((sum, child) => sum + child.width + GAP.across, -GAP.across);
  const inner = Math.max(BOX.width, ...rows.map(rowWidth));
  const bottoms = [];
  let y = GAP.header + GAP.down;
  for (const row of rows) {
    let x = GAP.padding + (inner - rowWidth(row)) / 2;
    for (const child of row) {
      Object.assign(child, { x, y });
      x += child.width + GAP.across;
    }
    y += Math.max(...row.map((child) => child.height));
    bottoms.push(y);
    y += GAP.down;
  }

  const entry = { row: -1, x: GAP.padding, width: inner, y: GAP.header, height: 0 };
  bottoms[-1] = GAP.header;
  const readers = new Map([entry, ...children].map((child) => [child, []]));
  children.forEach((child, at) => {
    for (const source of sources[at]) readers.get(children[source] ?? entry).push(child);
  });
  const { path, lanes } = route(readers, bottoms, GAP.padding + inner);
  item.edges = path;
  item.width = inner + 2 * GAP.padding + lanes * GAP.lane;
  item.height = y - GAP.down + GAP.padding;
  return item;
}

// An edge that skips a row goes round it, down a lane on the right. Readers of one value share one.
function route(readers, bottoms, right) {
  const middle = (box) => box.x + box.width / 2;
  const laneBusyUntil = [];
  let path = "";
  for (const [source, targets] of [...readers].sort(([a], [b]) => a.row - b.row)) {
    if (!targets.length) continue;
    const [x, y] = [middle(source), bottoms[source.row]];
    const lastRow = Math.max(...targets.map((target) => target.row));
    let lane = laneBusyUntil.findIndex((row) => row <= source.row);
    if (lastRow > source.row + 1) {
      if (lane < 0) lane = laneBusyUntil.length;
      laneBusyUntil[lane] = lastRow;
    }
    const side = right + (lane + 1) * GAP.lane + 2;
    path += `M${x} ${source.y + source.height}V${y}`;
    for (const target of targets) {
      const [toX, toY] = [middle(target), target.y];
      path +=
        target.row === source.row + 1
          ? `M${x} ${y}C${x} ${y + 14} ${toX} ${toY - 14} ${toX} ${toY}`
          : `M${x} ${y}q0 7 7 7H${side - 6}q6 0 6 6V${toY - 14}q0 6-6 6H${toX + 8}q-8 0-8 8`;
      path += `m-3-4l3 4l3-4`;
    }
  }
  return { path, lanes: laneBusyUntil.length };
}

globalThis.graphLayout = { nestByModule, place, GAP };
