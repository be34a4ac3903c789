// Draws the graphs before and after. Only open modules are drawn, so large graphs stay quick.

const HUES = 8;
const LAYOUT_HUES = { "channels-last": "hue-0", "channels-first": "hue-1", other: "hue-none" };

function svgElement(parent, tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

const shorten = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const countTransposes = (nodes) => nodes.reduce((sum, node) => sum + node.transpose, 0);

class Pane {
  constructor(element, { nodes, times, causes }, view) {
    const indexOf = new Map(nodes.map((node, index) => [node.name, index]));
    this.nodes = nodes;
    this.times = new Map(times);
    this.causes = new Map(causes);
    this.view = view;
    this.inputs = nodes.map((node) => node.inputs.flatMap((name) => indexOf.get(name) ?? []));
    this.root = graphLayout.nestByModule(nodes);
    this.canvas = element.querySelector(".canvas");
    this.caption = element.querySelector(".selection");
    this.selected = -1;

    const transposes = countTransposes(nodes);
    element.querySelector("[data-count]").textContent = counted(transposes, "transpose");
    const button = (action) => element.querySelector(`[data-action="${action}"]`);
    button("transpose").disabled = !transposes;
    button("transpose").onclick = () => this.findNext((node) => node.transpose);
    button("open").onclick = () => this.openAll(true);
    button("close").onclick = () => this.openAll(false);
    this.canvas.onclick = (event) => this.activate(event);
    this.canvas.onkeydown = (event) => ["Enter", " "].includes(event.key) && this.activate(event);

    this.openUntilFull();
  }

  // Opens the first modules until the pane has something to show.
  openUntilFull() {
    const shown = [...this.root.children];
    while (shown.length < 9) {
      const at = shown.findIndex((item) => item.children);
      if (at < 0) return;
      shown[at].open = true;
      shown.splice(at, 1, ...shown[at].children);
    }
  }

  openAll(open) {
    const visit = (item) => item.children?.forEach((child) => {
      if (child.children) child.open = open;
      visit(child);
    });
    visit(this.root);
    this.draw();
    this.centre();
  }

  centre() {
    this.canvas.scrollLeft = (this.canvas.scrollWidth - this.canvas.clientWidth) / 2;
  }

  activate(event) {
    const item = event.target.closest("[role=button]")?.item;
    if (!item) return;
    event.preventDefault();
    if (item.node) return this.select(item);
    const top = item.element.getBoundingClientRect().top;
    item.open = !item.open;
    this.draw();
    this.canvas.scrollTop += item.element.getBoundingClientRect().top - top;
    this.scrollTo(item, false);
    item.element.focus({ preventScroll: true });
  }

  select(item) {
    const { node } = item;
    this.selected = item.first;
    this.canvas.querySelector(".selected")?.classList.remove("selected");
    item.element.classList.add("selected");
    const reads = node.inputs.length ? `reads ${node.inputs.join(", ")}` : "";
    const facts = [`${node.name}: ${node.operator}`, this.causes.get(node.name), node.module];
    if (this.times.has(node.module)) facts.push(`${this.times.get(node.module)} in this module`);
    facts.push(node.shape, node.layout, node.group, reads);
    this.caption.textContent = facts.filter(Boolean).join(" · ");
  }

  // Returns how many characters of the first line it takes.
  drawTime({ element, path, width }) {
    const time = this.times.get(path) ?? "";
    if (time) svgElement(element, "text", { x: width - 9, y: 17, class: "aside time" }, time);
    return time.length;
  }

  scrollTo(item, vertically) {
    const [box, frame] = [item.element, this.canvas].map((part) => part.getBoundingClientRect());
    this.canvas.scrollLeft += box.left - frame.left - Math.max(0, frame.width - box.width) / 2;
    if (vertically) this.canvas.scrollTop += box.top - frame.top - frame.height / 2;
  }

  findNext(matches) {
    const found = this.nodes.flatMap((node, index) => (matches(node) ? index : []));
    const index = found.find((index) => index > this.selected) ?? found[0];
    if (index === undefined) return void (this.caption.textContent = "No match.");
    let item = this.root;
    while (item.children) {
      item.open = true;
      item = item.children.find((child) => child.last >= index);
    }
    this.draw();
    this.select(item);
    this.scrollTo(item, true);
    if (found.length > 1) this.caption.prepend(`${found.indexOf(index) + 1} of ${found.length} · `);
  }

  draw() {
    const { width, height } = graphLayout.place(this.root, this.inputs);
    const { header } = graphLayout.GAP;
    const svg = svgElement(new DocumentFragment(), "svg", {
      viewBox: `0 ${header} ${width} ${height - header}`,
      width: width * this.view.zoom,
      height: (height - header) * this.view.zoom,
    });
    this.drawChildren(svg, this.root);
    this.canvas.replaceChildren(svg);
  }

  drawChildren(parent, item) {
    svgElement(parent, "path", { class: "edges", d: item.edges });
    for (const child of item.children) {
      const group = svgElement(parent, "g", { transform: `translate(${child.x} ${child.y})` });
      const { width, height } = child;
      if (child.open) svgElement(group, "rect", { class: "frame", width, height, rx: 9 });
      child.element = svgElement(group, "g", { role: "button", tabindex: 0 });
      child.element.item = child;
      const boxHeight = child.open ? graphLayout.GAP.header : height;
      svgElement(child.element, "rect", { class: "box", width, height: boxHeight, rx: 7 });
      if (child.node) this.drawOperator(child);
      else this.drawModule(child);
      if (child.open) this.drawChildren(group, child);
    }
  }

  drawOperator(item) {
    const { element, node, first, label } = item;
    element.classList.add(this.view.colourOf(node));
    element.classList.toggle("selected", first === this.selected);
    const name = node.operator.replace(/^(torch\.ops\.)?(aten\.)?|\.(default|Tensor)$/g, "");
    const title = `${node.transpose ? "⇄ " : ""}${name}`;
    svgElement(element, "text", { x: 9, y: 17 }, shorten(title, 26 - this.drawTime(item)));
    const cause = this.causes.get(node.name) ?? "";
    const aside = cause || [shorten(label, 14), node.shape].filter(Boolean).join(" · ");
    svgElement(element, "text", { x: 9, y: 31, class: "aside" }, shorten(aside, 31));
    svgElement(element, "title", {}, `${node.operator}\n${node.module}\n${node.shape}\n${cause}`.trim());
  }

  drawModule(item) {
    const { element, label, open, first, last, width } = item;
    const nodes = this.nodes.slice(first, last + 1);
    element.classList.add(open ? "opened" : "closed");
    element.setAttribute("aria-expanded", Boolean(open));
    const name = shorten(label, 24 - this.drawTime(item));
    svgElement(element, "text", { x: 9, y: 17 }, `${open ? "−" : "+"} ${name}`);
    svgElement(element, "title", {}, label);
    if (open) return;
    const size = svgElement(element, "text", { x: 9, y: 31, class: "aside" }, counted(nodes.length, "node"));
    const transposes = countTransposes(nodes);
    if (transposes) svgElement(size, "tspan", { class: "badge" }, ` ⇄ ${transposes}`);
    const strip = 72;
    let x = width - strip - 9;
    for (const [colour, members] of [...Map.groupBy(nodes, this.view.colourOf)].sort()) {
      const share = (strip * members.length) / nodes.length;
      svgElement(element, "rect", { class: `share ${colour}`, x, y: 25, width: share, height: 5 });
      x += share;
    }
  }
}

function showGraphs(section) {
  const graphs = JSON.parse(section.querySelector("script").textContent);
  const groups = [...new Set(Object.values(graphs).flatMap((g) => g.nodes.flatMap((n) => n.group ?? [])))];
  const groupHues = new Map(groups.map((group, index) => [group, `hue-${index % HUES}`]));
  const colouring = section.querySelector("[name=colour]");
  colouring.hidden = !groups.length;
  colouring.value = groups.length ? "group" : "layout";
  const view = {
    zoom: 1,
    colourOf(node) {
      if (node.transpose) return "transpose";
      if (colouring.value === "layout") return LAYOUT_HUES[node.layout];
      return groupHues.get(node.group) ?? "hue-none";
    },
  };
  const panes = [...section.querySelectorAll(".pane")].map(
    (element) => new Pane(element, graphs[element.dataset.side], view),
  );

  function redraw() {
    const byLayout = colouring.value === "layout";
    const keys = byLayout ? Object.entries(LAYOUT_HUES) : [...groupHues].slice(0, HUES);
    const legend = [...keys, ["transpose", "transpose"]].map(([textContent, hue]) =>
      Object.assign(document.createElement("span"), { className: `key ${hue}`, textContent }),
    );
    if (!byLayout && groups.length > HUES) legend.push(`Colours repeat: ${groups.length} groups.`);
    section.querySelector(":scope > .legend").replaceChildren(...legend);
    for (const pane of panes) {
      const middle = (pane.canvas.scrollTop + pane.canvas.clientHeight / 2) / pane.canvas.scrollHeight;
      pane.draw();
      pane.centre();
      if (pane.canvas.scrollTop) {
        pane.canvas.scrollTop = middle * pane.canvas.scrollHeight - pane.canvas.clientHeight / 2;
      }
    }
  }

  colouring.onchange = redraw;
  for (const button of section.querySelectorAll("[data-zoom]")) {
    button.onclick = () => {
      view.zoom = Math.min(2, Math.max(0.1, view.zoom * button.dataset.zoom));
      redraw();
    };
  }
  section.querySelector("[name=find]").onkeydown = ({ key, target }) => {
    const wanted = target.value.trim().toLowerCase();
    if (key !== "Enter" || !wanted) return;
    const texts = (node) => [node.name, node.operator, node.module, node.group ?? ""];
    const matches = (node) => texts(node).some((text) => text.toLowerCase().includes(wanted));
    for (const pane of panes) pane.findNext(matches);
  };
  for (const link of document.querySelectorAll("[data-node]")) {
    link.onclick = () => panes.at(-1).findNext((node) => node.name === link.dataset.node);
  }
  redraw();
}

document.querySelectorAll(".graphs").forEach(showGraphs);
