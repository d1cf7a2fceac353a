// What every page does. The policy forbids styles in attributes, so a script sizes the bars.

for (const stack of document.querySelectorAll(".stack")) {
  const parts = [...stack.children];
  const total = parts.reduce((sum, part) => sum + Number(part.dataset.weight), 0);
  for (const part of parts) part.style.width = `${(100 * part.dataset.weight) / total || 0}%`;
}

byId("theme").addEventListener("click", () => {
  const { style } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  style.colorScheme = (style.colorScheme || system) === "dark" ? "light" : "dark";
});
