//! Has the threads of a cluster's process take turns, in place of interrupting each other.
//!
//! A message passes five threads on its way to another process's worker. By default, each that is woken takes the core
//! from the one that woke it, so they handle one message at a time, and each finds a cold cache.

/// Puts this thread, and those that it starts, under Linux's `SCHED_BATCH`. Their share of the processor stays the same.
/// A policy that the user has chosen is kept.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
pub fn schedule_in_batches() {
    // SAFETY: the parameters are plain numbers, which both calls use only while they run.
    unsafe {
        let (mut policy, mut parameters) = (0, std::mem::zeroed());
        let is_known = libc::pthread_getschedparam(libc::pthread_self(), &mut policy, &mut parameters) == 0;
        if is_known && policy == libc::SCHED_OTHER {
            // A sandbox may refuse it, and the job is then only slower.
            libc::pthread_setschedparam(libc::pthread_self(), libc::SCHED_BATCH, &parameters);
        }
    }
}

/// Other systems have no such policy.
#[cfg(not(target_os = "linux"))]
pub fn schedule_in_batches() {}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    /// The nice value and the policy of this thread.
    fn scheduling() -> [i32; 2] {
        let stat = std::fs::read_to_string("/proc/thread-self/stat").unwrap();
        let fields: Vec<_> = stat.rsplit_once(") ").unwrap().1.split(' ').collect();
        [16, 38].map(|at| fields[at].parse().unwrap())
    }

    #[test]
    fn later_threads_have_the_policy_and_keep_the_nice_value() {
        let in_batches = || {
            thread_priority::ThreadPriority::Min.set_for_current().unwrap();
            let [nice, policy] = scheduling();
            super::schedule_in_batches();
            let expected = if policy == libc::SCHED_OTHER { libc::SCHED_BATCH } else { policy };
            assert_eq!(std::thread::spawn(scheduling).join().unwrap(), [nice, expected]);
        };
        std::thread::spawn(in_batches).join().unwrap();
    }
}
