"""Prints ROUGE-L, chrF and classification metrics from rouge-score, sacreBLEU and scikit-learn."""

import json
import sys

from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.metrics import CHRF
from sklearn.metrics import f1_score

rows = json.loads(sys.argv[1])
rouge = RougeScorer(["rougeL"])
answers = [row["label"] for row in rows]
predictions = [row["prediction"] for row in rows]
result = {
    "rouge_l": [rouge.score(row["answer"], row["completion"])["rougeL"].fmeasure for row in rows],
    "chrf": [CHRF().sentence_score(row["completion"], [row["answer"]]).score / 100 for row in rows],
    "macro_f1": [f1_score(answers, predictions, labels=sorted(set(answers)), average="macro")],
}
print(json.dumps(result))
