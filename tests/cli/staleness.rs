//! Random graphs under random edits, against an account of what has been seen that owes nothing to keys.

use std::collections::{BTreeMap, HashSet};

use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::common::*;

const FILES: usize = 2;

#[derive(Clone)]
struct Stage {
    name: String,
    /// Which of the operators in `written`.
    kind: usize,
    /// Earlier stages.
    inputs: [usize; 2],
    value: usize,
    seed: usize,
    /// Whether `value` comes from the axis `v`.
    is_swept: bool,
}

#[derive(Clone)]
struct World {
    stages: Vec<Stage>,
    files: [Vec<usize>; FILES],
    axis: Vec<usize>,
}

impl Stage {
    fn random(index: usize, rng: &mut ChaCha8Rng) -> Self {
        Self {
            name: format!("s{}", rng.random::<u32>()),
            kind: if index == 0 { 0 } else { rng.random_range(0..5) },
            inputs: [(); 2].map(|()| rng.random_range(0..index.max(1))),
            value: rng.random_range(0..3),
            seed: rng.random_range(0..2),
            is_swept: rng.random_bool(0.15),
        }
    }

    /// Its operator, how many inputs it has, its parameters, and whether its seed matters.
    fn written(&self, value: Value) -> (&'static str, usize, Value, bool) {
        let spelt = value.as_str().map_or(value.to_string(), str::to_owned);
        match self.kind {
            0 => {
                ("data.load", 0, json!({"source": format!("{}.jsonl", self.value % FILES)}), false)
            }
            1 => (
                "data.map",
                1,
                json!({"columns": {"n": format!("{{{{ n % (2 + {spelt}) }}}}")}}),
                false,
            ),
            2 => ("data.filter", 1, json!({"where": format!("n >= {spelt}")}), false),
            3 => ("data.sample", 1, json!({"count": value}), true),
            _ => ("data.mix", 2, json!({}), false),
        }
    }

    fn has_axis(&self) -> bool {
        self.is_swept && (1..=3).contains(&self.kind)
    }
}

impl World {
    fn edit(&mut self, rng: &mut ChaCha8Rng) {
        let index = rng.random_range(0..self.stages.len());
        let (fresh, count) = (Stage::random(index, rng), self.stages.len());
        let stage = &mut self.stages[index];
        match rng.random_range(0..9) {
            0 => stage.name = fresh.name,
            1 => stage.kind = fresh.kind,
            2 => stage.inputs = fresh.inputs,
            3 => stage.value = fresh.value,
            4 => stage.seed = fresh.seed,
            5 => stage.is_swept = !stage.is_swept,
            // The size stays, and only the time of change could tell.
            6 => self.files[index % FILES][rng.random_range(0..4)] = rng.random_range(0..9),
            7 => {
                self.axis =
                    Vec::from_iter([0, 1, 2, 3].choose_multiple(rng, 1 + index % 3).copied())
            }
            _ => self.stages.push(Stage::random(count, rng)),
        }
    }

    fn write(&self, project: &Project, rng: &mut ChaCha8Rng) {
        let mut lines = Vec::from_iter(self.stages.iter().map(|stage| {
            let (op, count, with, _) = stage.written(if stage.has_axis() { json!("${v}") } else { json!(stage.value) });
            let names = Vec::from_iter(stage.inputs[..count].iter().map(|&input| &self.stages[input].name));
            let inputs = (count > 0).then(|| json!({"data": names}));
            let matrix = stage.has_axis().then(|| json!({"v": self.axis}));
            format!("{}: {}", stage.name, json!({"op": op, "inputs": inputs, "with": with, "seed": stage.seed, "matrix": matrix}))
        }));
        lines.shuffle(rng);
        project.pipeline(&lines.join("\n"));
        for (name, numbers) in self.files.iter().enumerate() {
            project.write_rows(&format!("{name}.jsonl"), numbers.iter().map(|n| json!({"n": n})));
        }
    }

    /// For each stage that ran or was cached, in words, all that its result may depend on.
    fn recipes(&self, bytes: &BTreeMap<String, String>) -> BTreeMap<String, Vec<String>> {
        let mut recipes: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for name in bytes.keys() {
            let (stem, arm) =
                name.split_once("@v=").map_or((&**name, None), |(stem, arm)| (stem, Some(arm)));
            let stage = self.stages.iter().find(|stage| stage.name == stem).unwrap();
            let value =
                arm.filter(|_| stage.has_axis()).map_or(stage.value, |arm| arm.parse().unwrap());
            let (op, count, with, is_seeded) = stage.written(json!(value));
            let inputs = stage.inputs[..count].iter().map(|&input| {
                let input = &self.stages[input].name;
                bytes.get(input).unwrap_or_else(|| &bytes[&format!("{input}@v={}", arm.unwrap())])
            });
            let recipe = match count {
                0 => json!([op, self.files[stage.value % FILES]]),
                _ => json!([op, with, is_seeded.then_some(stage.seed), Vec::from_iter(inputs)]),
            };
            recipes.entry(recipe.to_string()).or_default().push(name.clone());
        }
        recipes
    }
}

fn outputs(project: &Project, report: &Report) -> BTreeMap<String, String> {
    let text =
        |name: &String| String::from_utf8(project.read(report.output(name, "data"))).unwrap();
    report.0.keys().map(|name| (name.clone(), text(name))).collect()
}

#[test]
fn a_cached_run_gives_a_cold_runs_bytes_and_runs_exactly_what_is_new() {
    let (mut ran, mut spared) = (0, 0);
    for seed in 0..12 {
        let (project, rng) = (Project::new(""), &mut ChaCha8Rng::seed_from_u64(seed));
        let stages = (0..7).map(|index| Stage::random(index, rng)).collect();
        let mut past =
            vec![World { stages, files: [vec![1, 2, 3, 4], vec![0, 5, 2, 7]], axis: vec![0, 2] }];
        let mut seen = HashSet::new();
        for round in 0..12 {
            let mut world = past
                [if rng.random_bool(0.2) { rng.random_range(0..past.len()) } else { round }]
            .clone();
            (0..rng.random_range(0..6)).for_each(|_| world.edit(rng));
            world.write(&project, rng);

            let (plan, warm) = (project.plan(""), project.run(""));
            let bytes = outputs(&project, &warm);
            let cold = project.run(&format!("--cache-dir cold{round} --jobs 1"));
            assert_eq!(bytes, outputs(&project, &cold), "seed {seed}, round {round}");
            for (recipe, twins) in world.recipes(&bytes) {
                let count = |report: &Report, status| {
                    twins.iter().filter(|name| report.0[*name]["status"] == status).count()
                };
                let is_new = seen.insert(recipe.clone());
                assert_eq!(
                    count(&warm, "ran"),
                    usize::from(is_new),
                    "seed {seed}, round {round}: {recipe}"
                );
                assert_eq!(
                    count(&plan, if is_new { "cached" } else { "stale" }),
                    0,
                    "the plan of {recipe}"
                );
                (ran, spared) = (ran + usize::from(is_new), spared + usize::from(!is_new));
            }
            past.push(world);
        }
    }
    assert!(ran > 200 && spared > 200, "the edits were too tame or too wild: {ran}, {spared}");
}
