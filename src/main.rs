//! The `lakerace` command.

use libmimalloc_sys::{mi_option_set, mi_option_t};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The option `mi_option_purge_delay`, for which the bindings have no name.
const PURGE_DELAY: mi_option_t = 15;

/// mimalloc keeps freed memory for a second, which is faster. A job whose budget is full has no room for that.
fn return_freed_memory_at_once() {
    // SAFETY: it stores a number in mimalloc's table of options, which has this one.
    unsafe { mi_option_set(PURGE_DELAY, 0) }
}

fn main() -> std::process::ExitCode {
    lakerace::when_state_spills(return_freed_memory_at_once);
    lakerace::main()
}
