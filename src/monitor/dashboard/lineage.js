// What each table reads, and what reads it. A source or a table is known by an id.

export const sourceId = (name) => `source ${name}`;
export const tableId = (name) => `table ${name}`;
export const nameOf = (id) => id.slice(id.indexOf(" ") + 1);
export const isStage = (dataflow) => dataflow.type === "sql";

// By the id of each table, those of its inputs. A table comes after them.
export function inputsOf(dataflows) {
  const inputId = (input) => (input.table == null ? sourceId(input.source) : tableId(input.table));
  const own = (dataflow) => (isStage(dataflow) ? dataflow.inputs.map(inputId) : [sourceId(dataflow.name)]);
  return new Map(dataflows.flatMap((dataflow) => dataflow.tables.map((table) => [tableId(table.name), own(dataflow)])));
}

export const readersOf = (inputs, id) => [...inputs.keys()].filter((reader) => inputs.get(reader).includes(id));

// The table, all that it is made of, and all that is made of it.
export function lineageOf(inputs, id) {
  const reach = (next) => {
    const found = new Set([id]);
    found.forEach((one) => next(one).forEach((other) => found.add(other)));
    return [...found];
  };
  return new Set([...reach((one) => inputs.get(one) ?? []), ...reach((one) => readersOf(inputs, one))]);
}
