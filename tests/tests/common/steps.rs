//! A test made of steps on one guest, which takes too long to boot for each.

/// Runs each step that is due, and says how long it took. The scene is only set up if one is.
///
/// A step is marked `always` or `full`. `scripts/test` reads the rest, to run a step by its name:
/// - `after [...]`: the earlier steps that it relies on.
/// - `undone_by STEP`: it leaves the scene unfit for the steps after that one, unless that one runs too.
macro_rules! steps {
    ($set_up:expr; $(
        $when:ident $module:ident::$step:ident
        $(after [$($earlier:path),+ $(,)?])?
        $(undone_by $later:path)?
    ),+ $(,)?) => {{
        let scene = std::cell::LazyCell::new(|| $set_up);
        $(
            let name = concat!(stringify!($module), "::", stringify!($step));
            if crate::steps::is_due(name, stringify!($when)) {
                let scene = &*scene;
                let started = std::time::Instant::now();
                $module::$step(scene);
                // `scripts/test` counts a step as passed by this line.
                cloudtaser_host::note!("{:4} s  {name}", started.elapsed().as_secs());
            } else {
                cloudtaser_host::note!("skipped {name}");
            }
        )+
    }};
}

pub fn is_due(name: &str, when: &str) -> bool {
    match std::env::var("CLOUDTASER_TEST_SKIPPED_STEPS") {
        Ok(skipped) => !skipped.split(',').any(|step| step == name),
        Err(_) => when == "always" || crate::checks::is_full_run(),
    }
}
