// Writes what transformers.js makes of cases.json to answers.json.
import { readFileSync, writeFileSync } from "node:fs";
import * as library from "@huggingface/transformers";

const answers = {};
for (const [name, { kind, inputs, prompt, normalize }] of Object.entries(JSON.parse(readFileSync("cases.json")))) {
  const folder = `./${name}`;
  if (kind === "vectors") {
    const extract = await library.pipeline("feature-extraction", folder);
    answers[name] = (await extract(inputs.map((text) => prompt + text), { pooling: "mean", normalize })).tolist();
    continue;
  }
  const tokenizer = await library.AutoTokenizer.from_pretrained(folder);
  const loader = kind === "tiny" ? library.AutoModel : library.AutoModelForSequenceClassification;
  const model = await loader.from_pretrained(folder);
  const tokens =
    kind === "pairs"
      ? tokenizer(inputs.map((pair) => pair[0]), { text_pair: inputs.map((pair) => pair[1]), padding: true })
      : tokenizer(inputs, { padding: true });
  answers[name] = (await model(tokens)).logits.tolist();
}
writeFileSync("answers.json", JSON.stringify(answers));
