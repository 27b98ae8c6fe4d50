//! The job's clock: wall time, which names instants and ages files, and steady time, which paces its retries.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};

/// A test sets its wall time, and lets its steady time run fast.
#[derive(Clone)]
pub struct Clock {
    wall: Arc<dyn Fn() -> DateTime<Utc> + Send + Sync>,
    origin: Instant,
    speed: u32,
}

impl Clock {
    /// Its steady time runs `speed` times as fast as the machine's.
    pub fn new(wall: impl Fn() -> DateTime<Utc> + Send + Sync + 'static, speed: u32) -> Self {
        Self { wall: Arc::new(wall), origin: Instant::now(), speed }
    }

    /// The machine's own clock.
    pub fn system() -> Self {
        Self::new(Utc::now, 1)
    }

    /// The wall time.
    pub fn now(&self) -> DateTime<Utc> {
        (self.wall)()
    }

    /// The steady time.
    pub fn tick(&self) -> Instant {
        self.origin + self.origin.elapsed() * self.speed
    }

    /// How long a thread must wait for `span` of steady time to pass.
    pub fn real(&self, span: Duration) -> Duration {
        span / self.speed
    }
}

impl Default for Clock {
    fn default() -> Self {
        Self::system()
    }
}
