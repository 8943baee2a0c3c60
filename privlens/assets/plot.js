// The browser's half of the widget Plot.
const part = (model, name) => model.widget_manager.get_model(model.get(name).replace("IPY_MODEL_", ""));

async function load(model) {
  const script = await part(model, "script");
  const hidden = "const define = undefined, module = undefined;\n";
  const url = URL.createObjectURL(new Blob([hidden, script.get("value")], { type: "text/javascript" }));
  await import(url);
  URL.revokeObjectURL(url);
}

async function render({ model, el }) {
  const plot = el.appendChild(document.createElement("div"));
  el.classList.add("privlens-plot");
  try {
    await (globalThis.privlensLoaded ??= load(model));
  } catch (error) {
    delete globalThis.privlensLoaded;
    plot.textContent = `plotly could not be loaded: ${error}. Run this cell again.`;
    return;
  }
  const text = await part(model, "json");
  const clicked = ({ points: [point] }) => point.data.meta && model.send({ arm: point.data.meta, data: point.customdata });

  async function draw() {
    const json = text.get("value");
    plot.hidden = !json;
    await globalThis.privlensDraw(plot, json && JSON.parse(json));
    plot.removeAllListeners?.("plotly_click");
    plot.on?.("plotly_click", clicked);
  }

  text.on("change:value", draw);
  await draw();
  return () => {
    text.off("change:value", draw);
    globalThis.privlensDraw(plot, null);
  };
}

export default { render };
