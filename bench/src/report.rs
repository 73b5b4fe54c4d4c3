//! How every benchmark picks its parts, sums up its samples and prints its figures.

pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    None,
}

/// Whether `part` is to run, given the one that the command line asked for.
pub fn wanted(only: Option<&str>, part: &str) -> bool {
    only.is_none_or(|only| only == part)
}

pub fn figure(name: &str, value: f64, unit: &str, target: Target) {
    let verdict = |met: bool| if met { "met" } else { "MISSED" };
    let target = match target {
        Target::AtLeast(bound) => format!("at least {bound}: {}", verdict(value >= bound)),
        Target::AtMost(bound) => format!("at most {bound}: {}", verdict(value <= bound)),
        Target::None => String::new(),
    };
    let decimals = if value.abs() >= 100.0 { 0 } else { 2 };
    println!("{name:<64} {value:>10.decimals$} {unit:<8} {target}");
}

/// By nearest rank. `fraction` is from 0 to 1.
pub fn percentile(samples: &[f64], fraction: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() as f64 * fraction).ceil() as usize).clamp(1, sorted.len()) - 1]
}

pub fn median(samples: &[f64]) -> f64 {
    percentile(samples, 0.5)
}

/// The median of the rounds' ratios.
pub fn ratio(ours: &[f64], theirs: &[f64]) -> f64 {
    median(&ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs).collect::<Vec<_>>())
}

pub fn milliseconds(since: std::time::Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e3
}
