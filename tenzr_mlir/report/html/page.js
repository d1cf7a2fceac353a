const data = JSON.parse(byId("data").textContent);
const cells = data.cells.map(([text, value, detail, layout]) => {
  return { text, value, detail, layout, words: `${text} ${detail}`.toLowerCase() };
});
const tiling = new Tiling(data.mesh);
const sides = [...document.getElementsByName("side")];

function makeTable(name, onChoose) {
  const groups = data.tables[name].map((rows) => rows.map((row) => row.map((at) => cells[at])));
  return new Table(byId(name), groups, onChoose);
}

for (const name of ["collectives", "argument-memory", "temporaries"]) makeTable(name);
for (const name of ["times", "saved", "recomputed"].filter(byId)) makeTable(name);

for (const side of sides) {
  const table = makeTable(side.value, ([path, type]) => {
    if (side.checked) tiling.show(`${path.text}  ${type.text}`, path.layout);
  });
  byId(side.value).hidden = !side.checked;
  side.addEventListener("change", () => {
    for (const radio of sides) byId(radio.value).hidden = !radio.checked;
    table.draw();
  });
}
