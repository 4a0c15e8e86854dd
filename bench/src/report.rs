//! Samples, their summary, and whether they meet a target.

use std::fmt;

use anyhow::{Context, Result};
use serde::Serialize;

/// A case's first figure is its headline.
#[derive(Serialize)]
pub struct Report {
    case: String,
    ours: f64,
    baseline: f64,
    unit: &'static str,
    /// Every target of the case.
    met: bool,
    figures: Vec<Figure>,
}

#[derive(Serialize)]
pub struct Figure {
    what: String,
    unit: &'static str,
    pub ours: Summary,
    /// Whose, and their figure.
    baseline: Option<Baseline>,
    target: Option<Target>,
}

#[derive(Serialize)]
struct Baseline {
    of: &'static str,
    #[serde(flatten)]
    summary: Summary,
}

#[derive(Serialize)]
struct Target {
    statistic: Statistic,
    at_most: f64,
    met: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Statistic {
    Median,
    P99,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Summary {
    pub median: f64,
    pub p99: f64,
    /// From the first quartile to the third.
    pub spread: f64,
    samples: usize,
}

impl Summary {
    /// Percentiles are by nearest rank, so under a hundred samples p99 is the largest.
    pub fn of(samples: &[f64]) -> Self {
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        let rank = |percent: usize| (sorted.len() * percent).div_ceil(100).saturating_sub(1);
        let at = |percent| sorted.get(rank(percent)).copied().unwrap_or(f64::NAN);
        Self {
            median: at(50),
            p99: at(99),
            spread: at(75) - at(25),
            samples: sorted.len(),
        }
    }

    fn get(&self, statistic: Statistic) -> f64 {
        if statistic == Statistic::P99 {
            self.p99
        } else {
            self.median
        }
    }
}

impl Figure {
    pub fn new(what: impl Into<String>, unit: &'static str, ours: &[f64]) -> Self {
        Self {
            what: what.into(),
            unit,
            ours: Summary::of(ours),
            baseline: None,
            target: None,
        }
    }

    pub fn beside(self, of: &'static str, samples: &[f64]) -> Self {
        Self {
            baseline: Some(Baseline {
                of,
                summary: Summary::of(samples),
            }),
            ..self
        }
    }

    pub fn at_most(self, limit: f64) -> Self {
        self.with_target(Statistic::Median, limit)
    }

    /// A multiple of the baseline's median.
    pub fn at_most_times(self, factor: f64) -> Self {
        let theirs = self
            .baseline
            .as_ref()
            .map_or(f64::NAN, |baseline| baseline.summary.median);
        self.at_most(factor * theirs)
    }

    pub fn with_target(self, statistic: Statistic, at_most: f64) -> Self {
        Self {
            target: Some(Target {
                statistic,
                at_most,
                met: self.ours.get(statistic) <= at_most,
            }),
            ..self
        }
    }
}

impl Report {
    /// Its numbers are null in JSON.
    pub fn unmeasured(case: String) -> Self {
        Self {
            case,
            ours: f64::NAN,
            baseline: f64::NAN,
            unit: "",
            met: false,
            figures: Vec::new(),
        }
    }

    /// Where the headline has no peer, its limit is the baseline.
    pub fn new(case: String, figures: Vec<Figure>) -> Result<Self> {
        let first = figures.first().context("there is no figure")?;
        let Target {
            statistic, at_most, ..
        } = *first
            .target
            .as_ref()
            .context("the headline has no target")?;
        let baseline = first
            .baseline
            .as_ref()
            .map_or(at_most, |baseline| baseline.summary.get(statistic));
        let met = figures
            .iter()
            .filter_map(|figure| figure.target.as_ref())
            .all(|target| target.met);
        Ok(Self {
            case,
            ours: first.ours.get(statistic),
            baseline,
            unit: first.unit,
            met,
            figures,
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}: {}",
            self.case,
            if self.met { "met" } else { "NOT MET" }
        )?;
        for Figure {
            what,
            unit,
            ours,
            baseline,
            target,
        } in &self.figures
        {
            write!(f, "\n  {what}, in {unit}: {ours}")?;
            if let Some(Baseline { of, summary }) = baseline {
                write!(f, "\n    {of}: {summary}")?;
                if summary.median > 0.0 {
                    write!(
                        f,
                        "; ours is {:.3} times that",
                        ours.median / summary.median
                    )?;
                }
            }
            if let Some(Target {
                statistic,
                at_most,
                met,
            }) = target
            {
                let of = if *statistic == Statistic::P99 {
                    "p99 "
                } else {
                    ""
                };
                write!(
                    f,
                    "\n    target: {of}at most {at_most:.2}, {}",
                    if *met { "met" } else { "NOT MET" }
                )?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self {
                median, samples: 1, ..
            } => write!(f, "{median:.2}"),
            Self {
                median,
                p99,
                spread,
                samples,
            } => {
                write!(
                    f,
                    "{median:.2} (p99 {p99:.2}, spread {spread:.2}, {samples} samples)"
                )
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let samples = Vec::from_iter((1..=200).rev().map(f64::from));
        assert_eq!(
            Summary::of(&samples),
            Summary {
                median: 100.0,
                p99: 198.0,
                spread: 100.0,
                samples: 200
            }
        );
    }

    #[test]
    fn a_case_is_met_only_if_each_target_is() {
        let fast = || {
            Figure::new("time", "ms", &[1.0])
                .beside("peer", &[4.0])
                .at_most_times(0.5)
        };
        let met = |other: Figure| Report::new("case".into(), vec![fast(), other]).unwrap().met;
        assert!(met(Figure::new("without a target", "MB", &[9.0])));
        assert!(!met(Figure::new("too large", "MB", &[9.0]).at_most(4.0)));
        assert!(!met(Figure::new("never measured", "MB", &[]).at_most(4.0)));
        assert!(!met(
            Figure::new("with a tail", "ms", &[1.0, 1.0, 9.0]).with_target(Statistic::P99, 5.0)
        ));
    }
}
