// The states of sources and tables, and what is left of a report once its job has gone.

// The worst first.
export const STATES = ["stopped", "retrying", "waiting", "loading", "starting", "running", "ended", "unknown"];

export const tablesOf = (job) => job.dataflows.flatMap((dataflow) => dataflow.tables);
export const worstState = (items) => STATES.find((state) => items.some((one) => one.state === state));

// Nothing is running any more, and no rate or lag holds. What had stopped keeps its reason.
export function withoutLiveFigures(job, state) {
  const revive = (name, value) => {
    if (name === "rate") return NaN;
    if (name === "lag_seconds" || name === "load") return null;
    return name === "state" && value !== "stopped" ? state : value;
  };
  return JSON.parse(JSON.stringify(job), revive);
}
