// Draws a figure's JSON with plotly.js, for the report, the widgets and the docs. It follows the page's theme and width.
globalThis.privlensDraw ??= (() => {
  const DARK = {
    white: "rgba(0,0,0,0)",
    "#111111": "#f2f2f2",
    "#222222": "#e4e4e4",
    "#cccccc": "#666666",
    "#ececec": "#383838",
  };
  const CONFIG = { displaylogo: false, modeBarButtonsToRemove: ["sendDataToCloud", "sendChartToCloud", "lasso2d", "select2d"] };
  const shown = new Set();

  function isDark(element) {
    const [red, green, blue] = (getComputedStyle(element).color.match(/[\d.]+/g) ?? [0, 0, 0]).map(Number);
    return red + green + blue > 450; // the text is light
  }

  function paint(element) {
    const dark = (element.wasDark = isDark(element));
    const recolour = (key, value) => (dark && key.endsWith("color") && typeof value === "string" && DARK[value]) || value;
    const { data, layout } = JSON.parse(JSON.stringify(element.figure), recolour);
    const modebar = { bgcolor: "rgba(0,0,0,0)", color: "#888888", activecolor: "#0072B2", orientation: "v" };
    element.style.height = `${layout.height}px`;
    element.drawnWidth = element.clientWidth;
    return globalThis.Plotly.react(element, data, { ...layout, modebar, width: element.clientWidth || 700 }, CONFIG);
  }

  function repaint() {
    for (const element of shown) {
      const stale = element.wasDark !== isDark(element) || element.drawnWidth !== element.clientWidth;
      if (element.clientWidth && stale) paint(element);
    }
  }

  const sizes = new ResizeObserver(() => requestAnimationFrame(repaint));
  const later = () => [50, 500].forEach((wait) => setTimeout(repaint, wait)); // a theme's style sheet may still be loading
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", later);

  // With no figure, it forgets the element.
  return (element, figure) => {
    if (!figure) {
      shown.delete(element);
      sizes.unobserve(element);
      return globalThis.Plotly.purge(element);
    }
    if (!shown.size) new MutationObserver(later).observe(document.body, { attributes: true });
    element.figure = figure;
    shown.add(element);
    sizes.observe(element);
    return paint(element);
  };
})();
