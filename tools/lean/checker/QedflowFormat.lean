/-
Declarations as text. Lean maps an `.olean` file into memory unchecked, so a forged one can take over
the process that reads it. The judge reads only this text, and builds each term anew.

Each line is a JSON array: a tag, then fields. A name, level or term is the number of an earlier line
of its kind. Constructors and recursors are left for the kernel to derive, and free variables,
metavariables and unsafe or partial declarations cannot be written.
-/
import Lean.Environment
import Lean.Data.Json
import Lean.Util.FoldConsts

open Lean

namespace Qedflow

structure File where
  imports : Array Name := #[]
  declarations : Array Declaration := #[]

def valueOf : ConstantInfo → Option Expr
  | .defnInfo v => v.value
  | .thmInfo v => v.value
  | .opaqueInfo v => v.value
  | _ => none

def usedBy (info : ConstantInfo) : Array Name :=
  info.type.getUsedConstants ++ match info with
    | .inductInfo v => (v.all ++ v.ctors).toArray
    | .ctorInfo v => #[v.induct]
    | .recInfo v => v.all.toArray
    | _ => ((valueOf info).map (·.getUsedConstants)).getD #[]

section Writing

structure Written where
  names : Std.HashMap Name Nat := {}
  levels : Std.HashMap Level Nat := {}
  terms : Std.HashMap Expr Nat := {}
  constants : NameSet := {}

abbrev WriteM := ReaderT IO.FS.Handle (StateRefT Written IO)

def line (tag : String) (fields : Array Json) : WriteM Unit := do
  (← read).putStrLn (Json.arr (#[Json.str tag] ++ fields)).compress

partial def writeName (name : Name) : WriteM Json := do
  if let some i := (← get).names[name]? then return toJson i
  match name with
  | .anonymous => line "root" #[]
  | .str p s => line "str" #[← writeName p, s]
  | .num p n => line "num" #[← writeName p, toJson n]
  modifyGet fun s => (toJson s.names.size, { s with names := s.names.insert name s.names.size })

partial def writeLevel (level : Level) : WriteM Json := do
  if let some i := (← get).levels[level]? then return toJson i
  match level with
  | .zero => line "zero" #[]
  | .succ a => line "succ" #[← writeLevel a]
  | .max a b => line "max" #[← writeLevel a, ← writeLevel b]
  | .imax a b => line "imax" #[← writeLevel a, ← writeLevel b]
  | .param n => line "param" #[← writeName n]
  | .mvar _ => throw (.userError "a declaration has a metavariable")
  modifyGet fun s => (toJson s.levels.size, { s with levels := s.levels.insert level s.levels.size })

def binders : Array BinderInfo := #[.default, .implicit, .strictImplicit, .instImplicit]

partial def writeTerm (e : Expr) : WriteM Json := do
  if let .mdata _ inner := e then return ← writeTerm inner
  if let some i := (← get).terms[e]? then return toJson i
  let binder (i : BinderInfo) := toJson ((binders.findIdx? (· == i)).getD 0)
  match e with
  | .bvar i => line "bvar" #[toJson i]
  | .sort l => line "sort" #[← writeLevel l]
  | .const n ls => line "const" #[← writeName n, .arr (← ls.toArray.mapM writeLevel)]
  | .app f a => line "app" #[← writeTerm f, ← writeTerm a]
  | .lam n t b i => line "fun" #[← writeName n, ← writeTerm t, ← writeTerm b, binder i]
  | .forallE n t b i => line "forall" #[← writeName n, ← writeTerm t, ← writeTerm b, binder i]
  | .letE n t v b _ => line "let" #[← writeName n, ← writeTerm t, ← writeTerm v, ← writeTerm b]
  | .lit (.natVal n) => line "nat" #[toJson n]
  | .lit (.strVal s) => line "string" #[s]
  | .proj n i s => line "proj" #[← writeName n, toJson i, ← writeTerm s]
  | _ => throw (.userError "a declaration has a free variable or a metavariable")
  modifyGet fun s => (toJson s.terms.size, { s with terms := s.terms.insert e s.terms.size })

def writeNames (names : List Name) : WriteM Json := .arr <$> names.toArray.mapM writeName

/-- Writes a declaration after those that it uses. -/
partial def writeConstant (own : Std.HashMap Name ConstantInfo) (name : Name) : WriteM Unit := do
  let some info := own[name]? | return
  if (← get).constants.contains name || info.isUnsafe || info.isPartial then return
  let get! (n : Name) : IO ConstantInfo := do
    let some found := own[n]? | throw (.userError s!"`{n}` is missing from an inductive type")
    return found
  match info with
  | .ctorInfo v => writeConstant own v.induct
  | .recInfo v => v.all.forM (writeConstant own)
  | .quotInfo _ => return
  | .inductInfo v =>
    let types ← v.all.toArray.mapM fun n => do
      let .inductInfo type ← get! n | throw (.userError s!"`{n}` is not an inductive type")
      return (type, ← type.ctors.toArray.mapM (get! ·))
    modify fun s => { s with constants := (name :: v.all).foldl (·.insert ·) s.constants }
    for (type, constructors) in types do
      type.type.getUsedConstants.forM (writeConstant own)
      for it in constructors do it.type.getUsedConstants.forM (writeConstant own)
    let written ← types.mapM fun (type, constructors) => do
      let constructors ← constructors.mapM fun it =>
        return Json.arr #[← writeName it.name, ← writeTerm it.type]
      return Json.arr #[← writeName type.name, ← writeTerm type.type, .arr constructors]
    line "inductive" #[← writeNames v.levelParams, toJson v.numParams, .arr written]
  | _ =>
    modify fun s => { s with constants := s.constants.insert name }
    (usedBy info).forM (writeConstant own)
    let head := #[← writeName info.name, ← writeNames info.levelParams, ← writeTerm info.type]
    match info with
    | .thmInfo v => line "theorem" (head.push (← writeTerm v.value))
    | .opaqueInfo v => line "opaque" (head.push (← writeTerm v.value))
    | .defnInfo v =>
      let hint := match v.hints with | .opaque => 0 | .abbrev => 1 | .regular h => h.toNat + 2
      line "def" (head ++ #[← writeTerm v.value, toJson hint])
    | _ => line "axiom" head

def writeFile (data : ModuleData) (path : System.FilePath) : IO Unit := do
  let own := data.constants.foldl (fun map it => map.insert it.name it) {}
  let out ← IO.FS.Handle.mk path .write
  let all : WriteM Unit := do
    for it in data.imports do line "import" #[← writeName it.module]
    for it in data.constants do writeConstant own it.name
  (all.run out).run' {}
  out.flush

end Writing

section Reading

def item (items : Array α) (number : Json) : Except String α := do
  let some it := items[← number.getNat?]? | throw "a number is out of range"
  return it

def items (all : Array α) (numbers : Json) : Except String (List α) := do
  (← numbers.getArr?).toList.mapM (item all)

def readDeclaration (names : Array Name) (terms : Array Expr) (tag : String) (fields : List Json) :
    Except String Declaration := do
  if let ("inductive", [levels, parameters, types]) := (tag, fields) then
    let types ← (← types.getArr?).toList.mapM fun it => do
      let ctors ← (← (← it.getArrVal? 2).getArr?).toList.mapM fun it =>
        return { name := ← item names (← it.getArrVal? 0), type := ← item terms (← it.getArrVal? 1) }
      return { name := ← item names (← it.getArrVal? 0), type := ← item terms (← it.getArrVal? 1), ctors }
    if types.isEmpty then throw "an inductive declaration is empty"
    return .inductDecl (← items names levels) (← parameters.getNat?) types false
  let name :: levels :: type :: rest := fields | throw "a line is too short"
  let head : ConstantVal :=
    { name := ← item names name, levelParams := ← items names levels, type := ← item terms type }
  match tag, rest with
  | "axiom", [] => return .axiomDecl { head with isUnsafe := false }
  | "theorem", [v] => return .thmDecl { head with value := ← item terms v }
  | "opaque", [v] => return .opaqueDecl { head with value := ← item terms v, isUnsafe := false }
  | "def", [v, hint] =>
    let hints := match ← hint.getNat? with | 0 => .opaque | 1 => .abbrev | h + 2 => .regular h.toUInt32
    return .defnDecl { head with value := ← item terms v, hints, safety := .safe }
  | _, _ => throw "a line is of no known kind"

def readLevel (names : Array Name) (levels : Array Level) (tag : String) (a b : Json) :
    Except String Level :=
  match tag with
  | "zero" => return .zero
  | "succ" => return .succ (← item levels a)
  | "max" => return .max (← item levels a) (← item levels b)
  | "imax" => return .imax (← item levels a) (← item levels b)
  | _ => return .param (← item names a)

def readTerm (names : Array Name) (levels : Array Level) (terms : Array Expr) (tag : String)
    (a b c d : Json) : Except String Expr :=
  match tag with
  | "app" => return .app (← item terms a) (← item terms b)
  | "const" => return .const (← item names a) (← items levels b)
  | "bvar" => return .bvar (← a.getNat?)
  | "sort" => return .sort (← item levels a)
  | "fun" => return .lam (← item names a) (← item terms b) (← item terms c) (← item binders d)
  | "forall" => return .forallE (← item names a) (← item terms b) (← item terms c) (← item binders d)
  | "let" => return .letE (← item names a) (← item terms b) (← item terms c) (← item terms d) false
  | "nat" => return .lit (.natVal (← a.getNat?))
  | "string" => return .lit (.strVal (← a.getStr?))
  | _ => do
    let index ← b.getNat?
    if index ≥ 2 ^ 16 then throw "a field's number is out of range"
    return .proj (← item names a) index (← item terms c)

def parseFile (lines : Array String) : Except String File := do
  let mut names : Array Name := #[]
  let mut levels : Array Level := #[]
  let mut terms : Array Expr := #[]
  let mut file : File := {}
  for text in lines do
    let row ← (← Json.parse text).getArr?
    let tag ← (row.getD 0 .null).getStr?
    let (a, b) := (row.getD 1 .null, row.getD 2 .null)
    match tag with
    | "app" | "const" | "bvar" | "sort" | "fun" | "forall" | "let" | "nat" | "string" | "proj" =>
      terms := terms.push (← readTerm names levels terms tag a b (row.getD 3 .null) (row.getD 4 .null))
    | "root" => names := names.push .anonymous
    | "str" => names := names.push (.str (← item names a) (← b.getStr?))
    | "num" => names := names.push (.num (← item names a) (← b.getNat?))
    | "zero" | "succ" | "max" | "imax" | "param" => levels := levels.push (← readLevel names levels tag a b)
    | "import" => file := { file with imports := file.imports.push (← item names a) }
    | _ =>
      let declaration ← readDeclaration names terms tag (row.toList.drop 1)
      file := { file with declarations := file.declarations.push declaration }
  return file

def readFile (path : System.FilePath) : IO File := do
  IO.ofExcept (parseFile (← IO.FS.lines path))

end Reading

/-- Runs on a thread, whose stack `lean --tstack` sets, since proofs can be deep. -/
def onThread (action : IO Unit) : IO Unit := do
  IO.ofExcept (← IO.wait (← IO.asTask action .dedicated))

end Qedflow
