//! Shows where an `eval.classification` stage goes wrong, in the report and in the terminal.

use anyhow::Result;

use super::confusion::{ConfusionCounts, ConfusionMatrix, MAX_DRAWN_CLASSES};
use super::results::{StageResults, number_in, with_operator};
use super::section::{ReportItem, ReportSection};
use crate::store::Metrics;
use crate::table::{Row, Table};

pub const OPERATOR: &str = "eval.classification";
const MAX_ARMS: usize = 6;
/// Where there are too many classes to draw, each table lists this many classes or confusions.
const MAX_LISTED: usize = 12;

/// One result's mistakes, in a size that does not grow with the number of classes.
pub struct ClassificationSummary {
    pub matrix_caption: String,
    pub matrix: ConfusionMatrix,
    pub tables: Vec<CaptionedRows>,
}

pub struct CaptionedRows {
    pub caption: String,
    pub rows: Vec<Row>,
}

impl ClassificationSummary {
    /// Reads the stage's outputs of these names. It returns `None` if there are no classes.
    pub fn read(confusion: &Table, classes: &Table) -> Result<Option<Self>> {
        let counts = ConfusionCounts::read(confusion)?;
        let class_count = counts.class_count();
        if class_count == 0 {
            return Ok(None);
        }
        let mut matrix_caption = "The confusion matrix.".to_owned();
        let mut tables = vec![];
        if class_count > MAX_DRAWN_CLASSES {
            matrix_caption = format!(
                "The confusion matrix for {MAX_DRAWN_CLASSES} of the {class_count} classes, the most \
                 confused first."
            );
            let caption = "The most frequent confusions.".to_owned();
            tables.push(CaptionedRows { caption, rows: counts.most_frequent(MAX_LISTED) });
        }
        tables.push(worst_classes(classes.collect(Ok)?));
        tables.retain(|table| !table.rows.is_empty());
        Ok(Some(Self { matrix_caption, matrix: counts.matrix(), tables }))
    }

    fn into_items(self, stage: &str, remark: &str) -> Vec<ReportItem> {
        let caption = format!(
            "{} Each cell counts rows, and is darker the more of its class it holds.{remark}",
            self.matrix_caption
        );
        let mut items = vec![ReportItem::matrix(stage, caption, self.matrix)];
        for CaptionedRows { caption, rows } in self.tables {
            items.push(ReportItem::table(stage, caption, &rows));
        }
        items
    }
}

pub fn classification_section(stages: &[StageResults]) -> Result<ReportSection> {
    let mut items = vec![];
    for results in with_operator(stages, OPERATOR) {
        let arms = results.tables("confusion")?;
        let mut remark = String::new();
        if arms.len() > MAX_ARMS {
            remark = format!(" Only the first {MAX_ARMS} of {} arms are drawn.", arms.len());
        }
        for (arm, classes) in arms.iter().zip(results.tables("classes")?).take(MAX_ARMS) {
            if let Some(summary) = ClassificationSummary::read(&arm.table, &classes.table)? {
                items.extend(summary.into_items(&arm.stage.name, &remark));
            }
        }
    }
    Ok(ReportSection { title: "Classification", items })
}

/// Returns a stage's metrics without those of single classes, which the output `classes` holds too.
pub fn without_class_metrics(op: &str, metrics: &Metrics) -> Metrics {
    let mut metrics = metrics.clone();
    metrics.retain(|name, _| op != OPERATOR || !name.contains('/'));
    metrics
}

/// Lists the classes from the lowest F1 up. Of many classes, only the worst are listed.
fn worst_classes(mut rows: Vec<Row>) -> CaptionedRows {
    rows.retain(|class| number_in(class, "support") > 0.0);
    rows.sort_by(|a, b| number_in(a, "f1").total_cmp(&number_in(b, "f1")));
    let mut caption = "Each class, from the lowest F1 up.".to_owned();
    if rows.len() > MAX_DRAWN_CLASSES {
        caption = format!("The {MAX_LISTED} of the {} classes with the lowest F1.", rows.len());
        rows.truncate(MAX_LISTED);
    }
    CaptionedRows { caption, rows }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Class `i` has 100 rows, of which `i` are taken for the next class.
    fn summary(names: &[String]) -> Option<ClassificationSummary> {
        let mut confusion = vec![];
        let mut classes = vec![];
        for (index, name) in names.iter().enumerate() {
            let next = &names[(index + 1) % names.len()];
            confusion.push(json!({"answer": name, "prediction": name, "count": 100 - index}));
            confusion.push(json!({"answer": name, "prediction": next, "count": index}));
            classes.push(json!({"class": name, "f1": 1.0 - index as f64 / 100.0, "support": 100}));
        }
        let folder = tempfile::tempdir().unwrap();
        let table = |name: &str, rows: &[Value]| {
            let path = folder.path().join(name);
            let lines: String = rows.iter().map(|row| format!("{row}\n")).collect();
            std::fs::write(&path, lines).unwrap();
            Table { name: name.to_owned(), path }
        };
        ClassificationSummary::read(&table("confusion", &confusion), &table("classes", &classes))
            .unwrap()
    }

    #[test]
    fn of_many_classes_the_worst_are_listed() {
        let names: Vec<String> = (0..77).map(|index| format!("c{index}")).collect();
        let summary = summary(&names).unwrap();
        assert!(summary.matrix_caption.contains("16 of the 77 classes"));
        let [confusions, classes] = &summary.tables[..] else { panic!("there are two tables") };
        assert_eq!(confusions.rows.len(), MAX_LISTED);
        assert_eq!(
            [&confusions.rows[0]["answer"], &confusions.rows[0]["prediction"]],
            ["c76", "c0"]
        );
        assert_eq!(classes.caption, "The 12 of the 77 classes with the lowest F1.");
        let listed: Vec<&Value> = classes.rows.iter().map(|row| &row["class"]).collect();
        assert_eq!(json!(listed), json!(names[65..].iter().rev().collect::<Vec<_>>()));
    }

    #[test]
    fn a_class_name_stays_text_in_the_page() {
        assert!(summary(&[]).is_none());
        let names = ["<script>alert(1)</script>", "\"><img src=x>"].map(str::to_owned);
        let items = summary(&names).unwrap().into_items("scored", "");
        let sections = [ReportSection { title: "Classification", items }];
        let context = json!({"provenance": {"overrides": []}, "sections": sections});
        let page = crate::report::fill_template(&context).unwrap();
        assert!(page.contains(r#"<td class="right" style="--shade: 0.65">100</td>"#), "{page}");
        // It names a column, a row, and an entry in the table of classes.
        assert_eq!(page.matches("&lt;script&gt;").count(), 3);
        assert!(!page.contains("<script") && !page.contains("<img"));
    }

    #[test]
    fn only_a_classification_loses_its_metrics_by_class() {
        let metrics = Metrics::from_iter([("macro_f1".into(), 0.5), ("cat/f1".into(), 0.1)]);
        assert!(without_class_metrics(OPERATOR, &metrics).keys().eq(["macro_f1"]));
        assert_eq!(without_class_metrics("eval.grade", &metrics), metrics);
    }
}
